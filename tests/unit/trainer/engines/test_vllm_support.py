"""The preflight refuses vLLM where it would compute another model, or could take no update."""

import pytest
from transformers import AutoConfig

from nrl_trainer.engines import vllm_support
from nrl_trainer.preflight import parallelism
from tests.support.common import spec


@pytest.mark.parametrize(
    ("model_type", "words"),
    [("gemma3n_text", "per-layer embeddings"), ("gemma3n", "per-layer embeddings"), ("deepseek_v4", "cannot update")],
)
def test_the_error_names_the_other_engine(model_type, words):
    (problem,) = parallelism.model_problems(spec(rollout={"engine": "vllm"}), AutoConfig.for_model(model_type))
    assert words in problem
    assert problem.endswith("use transformers")
    assert vllm_support.problem(spec(rollout={"engine": "transformers"}), model_type) is None


def test_a_model_that_takes_no_update_can_still_be_evaluated():
    evaluating = spec(mode="evaluate", data={"train": None, "eval": [{"path": "org/held"}]}, rollout={"engine": "vllm"})
    assert vllm_support.problem(evaluating, "deepseek_v4") is None
