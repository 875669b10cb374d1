"""What is refused from a model's config alone."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from transformers import AutoConfig

from nrl_api.errors import UserError
from nrl_trainer.engines.vllm.engine import require_known_arguments
from nrl_trainer.preflight.parallelism import checked_config, model_problems
from tests.support.common import spec

SIZES = {"num_hidden_layers": 6, "num_attention_heads": 12, "num_key_value_heads": 4, "hidden_size": 96}
SIZES |= {"intermediate_size": 64}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 34}


def on_gpus(backend="megatron", engine_width=1, **parallelism):
    training = {"backend": backend, "parallelism": parallelism}
    return {"training": training, "rollout": {"tensorParallel": engine_width}, "cluster": {"trainer": {"gpus": 8}}}


@pytest.mark.parametrize(
    ("family", "settings", "changes", "words"),
    [
        ("gemma", {}, on_gpus(), ", qwen3_next, and this model is gemma; use fsdp"),
        ("llama", {"attention_bias": True}, on_gpus(), "sets attention_bias; use fsdp"),
        ("qwen2", {"use_sliding_window": True}, on_gpus(), "sets sliding_window; use fsdp"),
        ("llama", {"hidden_act": "gelu"}, on_gpus(), "gelu, not silu; use fsdp"),
        (
            "llama",
            {},
            on_gpus(tensor=8),
            "tensor: 8 does not divide the model's 4 key-value heads; it may be 1, 2 or 4",
        ),
        (
            "llama",
            {},
            on_gpus(pipeline=8),
            "pipeline: 8 stages are more than the model's 6 layers; it may be 1, 2 or 4",
        ),
        ("llama", {}, on_gpus(pipeline=2, virtualStages=4), "than the model's 6 layers; it may be at most 3"),
        ("mistral", {"sliding_window": 8}, on_gpus(context=2), "since its attention has a sliding window; use 1"),
        ("deepseek_v3", {}, on_gpus(context=2), "since it has latent attention; use 1"),
        ("qwen3_next", {}, on_gpus(context=2), "since it has recurrent layers; use 1"),
        ("gpt_oss", {}, on_gpus(context=2), "since its attention has sinks; use 1"),
        ("gpt_oss", {}, on_gpus(tensor=2), "since they have biases; set expert above 1 too, or use 1"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, on_gpus(), "swiglu_alpha is 1.0, not 1.702; use fsdp"),
        ("deepseek_v3", {"topk_group": 2}, on_gpus(), "num_experts_per_tok is not twice its topk_group; use fsdp"),
        ("glm4_moe", {"norm_topk_prob": False}, on_gpus(), "turns norm_topk_prob off; use fsdp"),
        ("mixtral", {"num_experts_per_tok": 1}, on_gpus(), "the weight of a token's only expert; use fsdp"),
        ("qwen3_next", {"linear_num_key_heads": 2}, on_gpus(tensor=4), "2 key heads of a delta net; it may be 1 or 2"),
        ("qwen2", {"head_dim": 32}, on_gpus(), "would ignore this qwen2 model's head_dim; use transformers"),
        ("llama", {}, on_gpus(expert=2), "expert: org/model has no experts; use 1"),
        ("qwen3_moe", EXPERTS, on_gpus(expert=4), "expert: 4 does not divide the model's 6 experts; it may be 1 or 2"),
        ("qwen3_moe", EXPERTS, on_gpus(tensor=4), "34 units of an expert; it may be 1 or 2"),
        ("llama", {}, on_gpus("fsdp", context=8), "12 attention heads; it may be 1, 2 or 4"),
        ("llama", {}, on_gpus(engine_width=8), "4 key-value heads; it may be 1, 2 or 4"),
    ],
)
def test_a_refusal_names_the_values_that_would_work_and_needs_no_weights(tmp_path, family, settings, changes, words):
    AutoConfig.for_model(family, **SIZES | settings).save_pretrained(tmp_path)
    with pytest.raises(UserError) as error:
        checked_config(spec(model={"name": str(tmp_path)}, **changes), str(tmp_path))
    (problem,) = error.value.problems
    assert problem.replace(str(tmp_path), "org/model").endswith(words)


@given(st.fixed_dictionaries({kind: st.integers(1, 8) for kind in ("tensor", "pipeline", "context", "expert")}))
def test_each_value_that_a_refusal_suggests_is_accepted(sizes):
    try:
        spec(**on_gpus(**sizes))
    except ValidationError as error:
        alone, kind, values = re.search(
            r"; (with the other sizes at 1, )?(\w+) may be ([\d, or]+)", str(error)
        ).groups()
        for value in re.findall(r"\d+", values):
            accepted = spec(**on_gpus(**({} if alone else sizes) | {kind: int(value)}))
            assert getattr(accepted.training.parallelism, kind) == int(value)


def test_a_layout_that_fits_is_accepted():
    config = AutoConfig.for_model("qwen3_moe", **SIZES | EXPERTS)
    assert model_problems(spec(**on_gpus(engine_width=4, tensor=4, pipeline=2, expert=2)), config) == []


def test_each_pipeline_stage_needs_a_lora_target():
    def problems(*targets):
        run = spec(model={"lora": {"targets": list(targets)}}, **on_gpus(pipeline=2))
        return model_problems(run, AutoConfig.for_model("llama", **SIZES))

    assert problems("layers.0.self_attn.q_proj", "layers.5.mlp.up_proj") == []
    (problem,) = problems("layers.0.self_attn.q_proj")
    assert problem.startswith(
        "spec.model.lora.targets: the pipeline stage of layers 3 to 5 would have nothing to train"
    )


@pytest.mark.slow
def test_a_mistyped_engine_argument_is_refused():
    require_known_arguments(spec(rollout={"engineArgs": {"max_num_seqs": 4}}).rollout)
    with pytest.raises(UserError, match=r"engineArgs.max-num-seq: .* did you mean max_num_seqs\?"):
        require_known_arguments(spec(rollout={"engineArgs": {"max-num-seq": 4}}).rollout)
