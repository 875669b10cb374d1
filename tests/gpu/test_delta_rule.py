"""The GPU bundle's check of the delta rule passes, with FLA's real kernels in Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest

from tests.simulated_gpu import build
from tests.support.common import CHECKOUT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def with_fla():
    search_path = [str(build.cuda_image_package("fla-core")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}


def test_no_state_passes_between_packed_samples(tmp_path, with_fla):
    results = tmp_path / "results.json"
    subprocess.run([sys.executable, "-m", "bench.gpu", "--tiny", results, "delta-rule"], cwd=CHECKOUT, env=with_fla)
    outcome = json.loads(results.read_text())["parts"]["delta-rule"]
    assert outcome["passed"], outcome


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_a_rank_that_has_fla_trains_a_delta_net_as_transformers_does(tmp_path, with_fla, backend):
    check = f"measure(Path({str(tmp_path)!r}), tiny=True, backend={backend!r}, dtype='float32', only='delta-net')"
    program = f"from pathlib import Path; from bench.gpu.backend_checks import measure; {check}"
    subprocess.run([sys.executable, "-c", program], cwd=CHECKOUT, env=with_fla, check=True)  # A wide gap raises.


def test_a_process_that_computes_on_a_cpu_does_without_fla(with_fla):
    program = """
import inspect
from nrl_trainer import devices
devices.prepare_for_training(gpu={gpu})
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule as rule
print(inspect.getclosurevars(rule).nonlocals["implementation"].__module__.partition(".")[0])
"""
    for gpu, library in ((True, "fla"), (False, "transformers")):
        output = subprocess.check_output([sys.executable, "-c", program.format(gpu=gpu)], env=with_fla, text=True)
        assert output.splitlines()[-1] == library
