"""Qwen3.5, dense or with experts, alone or beside a vision tower: Qwen3-Next with its weights stored otherwise."""

from typing import Any

from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    ModelDescription,
    refuse_settings,
)
from nrl_trainer.models.megatron.families import qwen3_next
from nrl_trainer.models.megatron.weight_rules import (
    RowRun,
    StoredForm,
    TensorSplit,
    expert_rule,
)

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
# Some files have all experts of a layer in two tensors, and others have a matrix for each.
_GATE_UP = "mlp.experts.gate_up_proj"
_STACKED_EXPERTS = (
    expert_rule("linear_fc1.weight", TensorSplit.ROWS, _GATE_UP, _GATE_UP, form=StoredForm.STACKED),
    expert_rule("linear_fc2.weight", TensorSplit.COLUMNS, "mlp.experts.down_proj", form=StoredForm.STACKED),
)


def describe(config: Any) -> ModelDescription:
    text = config.get_text_config()
    refuse_settings(text, "attention_bias")
    has_tower = text is not config
    has_experts = text.model_type == "qwen3_5_moe_text"
    net = qwen3_next.delta_net(text)
    input_runs = [
        *qwen3_next.qkv_runs("linear_attn.in_proj_qkv.weight", net),
        RowRun("linear_attn.in_proj_z.weight", net.values_per_key * net.value_size),
        RowRun("linear_attn.in_proj_b.weight", net.values_per_key),
        RowRun("linear_attn.in_proj_a.weight", net.values_per_key),
    ]
    return ModelDescription(
        text,
        layers=[DecoderLayer(has_experts, has_delta_net=kind == "linear_attention") for kind in text.layer_types],
        rules=[*qwen3_next.rules(text, input_runs), *_STACKED_EXPERTS],
        attention=qwen3_next.ATTENTION,
        delta_net=net,
        experts=qwen3_next.experts(text, normalized=True) if has_experts else None,
        # A text token has the same position on all three axes of the multimodal RoPE, which makes that the plain one.
        rotary_share=text.rope_parameters.get("partial_rotary_factor", 1.0),
        zero_centered_norms=True,
        prefixes=("model.language_model",) if has_tower else ("model", "model.language_model"),
        tower_prefix="model.visual." if has_tower else None,
    )
