"""The estimate of host memory, held against the peak of a real local run's rank and engine."""

import os
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from transformers import AutoConfig

from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.models.pretrained import build_meta_model, max_sample_length
from nrl_trainer.preflight import host_footprint
from nrl_trainer.preflight.gpus import GIB
from nrl_trainer.preflight.model_shape import ModelShape
from tests.support.common import PLUGIN, tiny_model, tiny_project, tiny_run, write_manifest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
TITLES = {"ray::TrainWorker": "rank", "ray::EngineWorker": "engine"}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
SIZES = {
    "23M": HEADS | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6},
    "111M": HEADS | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8},
}


def resident(pid):
    """The process's PSS without the pages of files, which the kernel takes back before it kills anything."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", rollup, re.MULTILINE)))


def sample(launcher):
    peaks = Counter()
    for process in launcher.children(recursive=True):
        with suppress(psutil.Error, OSError):  # It has ended meanwhile.
            title = "".join(process.cmdline()[:1]).partition(".")[0].strip()
            peaks[TITLES.get(title, "others")] += resident(process.pid)
    peaks["workers"] = peaks["rank"] + peaks["engine"]
    return peaks


def peaks_of_a_run(folder, manifest):
    file = write_manifest(folder / "run.yaml", manifest)
    log = folder / "log"
    command = [PLUGIN, "launch", "-f", file, "--local", "--output", folder / "output"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    peaks = Counter()
    with (
        log.open("w") as output,
        psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT) as run,
    ):
        while run.poll() is None:
            peaks |= sample(run)
            time.sleep(0.2)
    assert run.returncode == 0, log.read_text()
    # Without a gradient, the steps would have skipped their samples.
    assert any(step["gradNorm"] for step in RunDirectory(folder / "output").metrics())
    return peaks


def estimated_and_measured(folder, size, **changes):
    tiny_project(folder)
    model = tiny_model(folder / "random", **size)
    # Two steps follow a save in the background, so its copy is there together with a gradient.
    settings = {"training": {"steps": 3, "learningRate": 1e-5}, "checkpoints": {"everySteps": 1, "keep": 1}}
    manifest = tiny_run(**{"model": {"name": str(model)}, "storage": None} | settings | changes)
    spec = TrainingSpec.model_validate(manifest["spec"])
    config = AutoConfig.from_pretrained(model)
    shape = ModelShape.of(build_meta_model(config), max_sample_length(spec, config))
    rank = host_footprint.rank_need(spec, shape)
    engine = host_footprint.engine_need(spec, shape)
    needs = {"rank": rank, "engine": engine, "workers": rank + engine}
    peaks = peaks_of_a_run(folder, manifest)
    print(f"{shape.parameters / 1e6:.0f}M parameters; the other processes took {peaks['others'] / GIB:.2f} GiB")
    for name, need in needs.items():
        print(f"{name}: {peaks[name] / GIB:.2f} GiB; estimated {need.least / GIB:.2f} to {need.likely / GIB:.2f}")
    return needs, peaks


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("size", SIZES)
def test_the_estimate_is_within_a_quarter_of_the_peak(tmp_path, size):
    needs, peaks = estimated_and_measured(tmp_path, SIZES[size])
    for name, need in needs.items():
        assert need.least <= peaks[name], name
        assert need.likely == pytest.approx(peaks[name], rel=0.25), name
