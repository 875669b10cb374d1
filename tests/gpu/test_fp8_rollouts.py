"""The GPU bundle's checks of FP8 rollouts pass on the simulated GPU."""

import json
import subprocess
import sys

import pytest

from tests.support.common import CHECKOUT

pytestmark = pytest.mark.slow

DENSE = {"qkv_proj.weight", "o_proj.weight", "gate_up_proj.weight", "down_proj.weight"}
EXPERTS = {"routed_experts.w13_weight", "routed_experts.w2_weight"}


@pytest.mark.parametrize(
    ("part", "quantized"), [("fp8-dense", DENSE), ("fp8-moe", DENSE | EXPERTS)], ids=["dense", "moe"]
)
def test_each_update_is_quantized_again(tmp_path, part, quantized):
    results = tmp_path / "results.json"
    subprocess.run([sys.executable, "-m", "bench.gpu", "--tiny", results, part], cwd=CHECKOUT)
    outcome = json.loads(results.read_text())["parts"][part]
    assert outcome["passed"], outcome
    # The router, the embeddings and the output layer are not among them.
    assert {".".join(name.split(".")[-2:]) for name in outcome["figures"]["fp8Parameters"]} == quantized
