"""A run that does not fit its simulated GPU changes its own settings, and ends with the same weights."""

import os
import random
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from nrl_api.storage.run_directory import RunDirectory
from tests import simulated_gpu
from tests.support.common import PLUGIN, tiny_model, write_manifest, write_rows

pytestmark = pytest.mark.slow

SMALL_GPU_MIB = 300
STEPS = 2
SPEC = {
    "model": {"name": "./model", "dtype": "float32"},
    "algorithm": {"name": "sft"},
    "data": {"train": {"path": "rows.jsonl"}},
    "training": {"steps": STEPS, "batchSize": 16, "learningRate": 1e-4, "maxTokensPerDevice": 8192},
    "cluster": {"trainer": {"gpus": 1}},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    tiny_model(folder / "model", "llama", hidden_size=128, intermediate_size=2048, max_position_embeddings=512)
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdefgh ", k=240)) for _ in range(32)]
    write_rows(folder / "rows.jsonl", [{"prompt": text[:40], "completion": text[40:]} for text in texts])
    manifest = {"apiVersion": "nrl.dev/v1alpha1", "kind": "RLRun", "metadata": {"name": "tight"}, "spec": SPEC}
    write_manifest(folder / "run.yaml", manifest)
    return folder


def launch(project, output, memory_mib, *settings):
    command = [PLUGIN, "launch", "-f", project / "run.yaml", "--local", "--output", output]
    command += [f"--set={setting}" for setting in settings]
    environment = os.environ | simulated_gpu.environment(gpus=1, memory_mib=memory_mib)
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return RunDirectory(output)


def weights(directory):
    return load_file(directory.model / "model.safetensors")


def test_it_finishes_with_the_weights_of_a_run_that_had_the_smaller_setting(project, tmp_path):
    mended = launch(project, tmp_path / "mended", SMALL_GPU_MIB)
    (adjustments,) = mended.record().memory_adjustments.values()
    print(adjustments)
    assert "OutOfMemoryError: CUDA out of memory" in mended.log(1).read_text()
    assert adjustments[0].field == "training.maxTokensPerDevice"
    assert mended.exported_step() == STEPS
    assert mended.record().spec["training"]["maxTokensPerDevice"] == 8192

    settings = [f"{adjustment.field}={adjustment.value}" for adjustment in adjustments]
    given = launch(project, tmp_path / "given", SMALL_GPU_MIB, *settings)
    assert given.next_attempt() == 2
    torch.testing.assert_close(weights(mended), weights(given), rtol=0, atol=0)

    roomy = launch(project, tmp_path / "roomy", simulated_gpu.H100_MEMORY_MIB)
    assert roomy.next_attempt() == 2
    for name in ("loss", "gradNorm"):
        expected = [row[name] for row in roomy.metrics()]
        assert [row[name] for row in mended.metrics()] == pytest.approx(expected, rel=1e-4)
