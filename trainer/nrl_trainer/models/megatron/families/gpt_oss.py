"""GPT-OSS: biases throughout, attention with sinks and in some layers a window, and clamped experts."""

from typing import Any

from nrl_trainer.models.megatron import weight_rules
from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    Experts,
    GroupedQueryAttention,
    ModelDescription,
    UnsupportedModel,
)
from nrl_trainer.models.megatron.weight_rules import (
    StoredForm,
    TensorSplit,
    expert_rule,
    layer_rule,
)

MODEL_TYPES = ("gpt_oss",)
_QUICK_GELU_SLOPE = 1.702
_RULES = (
    layer_rule("self_attention.linear_proj.bias", TensorSplit.NONE, "self_attn.o_proj.bias"),
    layer_rule("self_attention.core_attention.sinks", TensorSplit.ROWS, "self_attn.sinks"),
    layer_rule("mlp.router.weight", TensorSplit.NONE, "mlp.router.weight"),
    layer_rule("mlp.router.bias", TensorSplit.NONE, "mlp.router.bias"),
    # Tensor parallelism does not split an expert that has biases.
    expert_rule("linear_fc1.weight", TensorSplit.NONE, "mlp.experts.gate_up_proj", form=StoredForm.STACKED_TRANSPOSED),
    expert_rule("linear_fc1.bias", TensorSplit.NONE, "mlp.experts.gate_up_proj_bias", form=StoredForm.STACKED),
    expert_rule("linear_fc2.weight", TensorSplit.NONE, "mlp.experts.down_proj", form=StoredForm.STACKED_TRANSPOSED),
    expert_rule("linear_fc2.bias", TensorSplit.NONE, "mlp.experts.down_proj_bias", form=StoredForm.STACKED),
)


def describe(config: Any) -> ModelDescription:
    if not config.attention_bias:
        raise UnsupportedModel("this model's config turns attention_bias off")
    # transformers 5.17, on which the GPU bundle runs, has the slope and the limit in its code, and not in the config.
    if getattr(config, "swiglu_alpha", _QUICK_GELU_SLOPE) != _QUICK_GELU_SLOPE:
        raise UnsupportedModel(f"this model's swiglu_alpha is {config.swiglu_alpha}, not {_QUICK_GELU_SLOPE}")
    return ModelDescription(
        config,
        layers=[DecoderLayer(has_experts=True, has_window=kind == "sliding_attention") for kind in config.layer_types],
        rules=[*weight_rules.llama(config), weight_rules.qkv(config, "bias"), *_RULES],
        attention=GroupedQueryAttention(qkv_bias=True, sinks=True, window=config.sliding_window),
        experts=Experts(
            count=config.num_local_experts,
            per_token=config.num_experts_per_tok,
            size=config.intermediate_size,
            clamp=getattr(config, "swiglu_limit", 7.0),
            interleaved=True,
        ),
        biases=True,
    )
