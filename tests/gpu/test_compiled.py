"""FSDP2's compiled layers beside its eager ones. The other tests on the simulated GPU compile nothing."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.common import CHECKOUT
from tests.support.trainer import models

pytestmark = pytest.mark.slow
HEAD_GRAPHS = 2  # Forward and backward.


@pytest.mark.parametrize(
    ("name", "options", "layer_graphs", "bound"),
    [
        ("qwen2", [], 1, 0.05),
        ("qwen3", ["lora", "recompute"], 2, 0.05),  # Under LoRA the first layer's input needs no gradient.
        ("mistral", [], 1, 0.05),
        ("qwen3_moe", [], 2, 0.25),  # Attention and the norms. Rounding can send a token to another expert.
        ("gpt_oss-usual-limit", [], 3, 0.25),  # Attention with a window and without, and the norms.
    ],
)
def test_all_layers_and_lengths_share_one_compilation(tmp_path, name, options, layer_graphs, bound):
    compiling = {"TORCHDYNAMO_DISABLE": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | compiling | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "tests.gpu.compiled_rank", models.build(tmp_path, name), *options]
    output = subprocess.run(command, env=environment, cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout
    report = json.loads(output.splitlines()[-1])
    assert report["graph_breaks"] == []
    assert report["graphs"] == HEAD_GRAPHS + layer_graphs
    assert report["recompiles"] == 0
    assert report["launch_share"] < 0.9
    assert report["error"] < bound
