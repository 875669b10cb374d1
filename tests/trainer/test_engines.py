import json
import subprocess
import sys

import pytest
import torch

from nrl_trainer.engines.vllm_cpu import kernels
from tests.support import CHECKOUT, tiny_model
from tests.trainer.engine_probe import STOPS
from tests.trainer.ranks import GPU

MODELS = {"llama": {"tie_word_embeddings": True}, "mistral": {"sliding_window": 16}, "qwen3": {}}
CASES = [
    ("vllm", "llama"),
    ("transformers", "llama"),
    *(pytest.param(case, marks=pytest.mark.slow) for case in [("vllm", "mistral"), ("vllm", "qwen3")]),
    pytest.param(("transformers", "mistral"), marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def seen(request, tmp_path_factory):
    engine, family = request.param
    folder = tmp_path_factory.mktemp(engine)
    model = tiny_model(folder / "model", family, **MODELS[family])
    # Sampling settings that a model ships must not narrow the distribution.
    (model / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "top_k": 2, "repetition_penalty": 2.0})
    )
    subprocess.run(
        [sys.executable, "-m", "tests.trainer.engine_probe", engine, model, folder], cwd=CHECKOUT, check=True
    )
    return json.loads((folder / "seen.json").read_text()) | {"engine": engine}


def test_logprobs_match_the_trainers_after_a_weight_update(seen):
    assert seen["gap_to_transformers"] < 1e-4
    assert seen["gap"] < 1e-5
    assert seen["stale_gap"] > 0.1
    assert seen["versions"] == [[0], [1]]


def test_an_update_that_misses_weights_is_refused(seen):
    assert "the weight update missed" in seen["refusal"]


def test_a_reply_keeps_its_stop_token_or_is_marked_as_cut_off(seen):
    assert set(seen["cut_off"]) == {True, False}
    for tokens, cut_off in zip(seen["tokens"], seen["cut_off"], strict=True):
        assert not set(tokens[:-1]) & set(STOPS)
        assert len(tokens) == 12 if cut_off else tokens[-1] in STOPS


def test_a_reply_depends_on_its_seed_and_not_on_its_batch(seen):
    assert seen["alone"] == seen["tokens"][3]
    assert len({tuple(tokens) for tokens in seen["tokens"]}) > 6


def test_only_vllm_on_a_cpu_imports_the_stand_ins(seen):
    assert seen["stand_ins"] == (seen["engine"] == "vllm" and not GPU)


def test_the_sampling_stand_in_follows_the_distribution():
    chances = torch.tensor([0.0, 0.6, 0.0, 0.3, 0.1, 0.0])
    drawn = kernels.sample(chances.log().expand(5000, -1), torch.arange(5000))
    shares = drawn.bincount(minlength=6) / 5000
    torch.testing.assert_close(shares, chances, rtol=0.12, atol=0)
