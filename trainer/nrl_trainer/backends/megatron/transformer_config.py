"""Megatron's settings for a model and a run."""

from typing import Any

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer.transformer_config import TransformerConfig

from nrl_api.spec.parallelism import Parallelism
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.devices import DTYPES
from nrl_trainer.models.dimensions import head_size
from nrl_trainer.models.megatron.description import Experts, LatentAttention, ModelDescription

_Options = dict[str, object]


def expert_tp_size(layout: Parallelism) -> int:
    """The tensor parallelism within an expert. Experts are small, and compute faster whole."""
    return 1 if layout.expert > 1 else layout.tensor


def virtual_size(layout: Parallelism) -> int | None:
    """The stages of each rank, as Megatron takes them: any number, even 1, selects its interleaved schedule."""
    return layout.virtual_stages if layout.virtual_stages > 1 else None


def build(description: ModelDescription, config: BackendConfig) -> Any:
    """Returns the `TransformerConfig`. Later options take the place of earlier ones."""
    options = _run_options(config) | _model_options(description) | _attention_options(description)
    if description.experts and description.has_experts:
        options |= _expert_options(description.experts, config.replays_routes)
    return TransformerConfig(**options)


def _run_options(config: BackendConfig) -> _Options:
    layout = config.training.parallelism
    dtype = DTYPES[config.precision]
    options: _Options = {
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "perform_initialization": False,
        "use_cpu_initialization": not config.gpu,
        "transformer_impl": "transformer_engine" if HAVE_TE else "local",
        "bias_activation_fusion": config.gpu,
        "apply_rope_fusion": HAVE_TE and layout.context == 1,  # It cannot split our angles, which are for each token.
        "gradient_accumulation_fusion": HAVE_TE and not config.lora,
        "tensor_model_parallel_size": layout.tensor,
        "sequence_parallel": layout.tensor > 1,
        "pipeline_model_parallel_size": layout.pipeline,
        "virtual_pipeline_model_parallel_size": virtual_size(layout),
        "context_parallel_size": layout.context,
        "expert_model_parallel_size": layout.expert,
        "expert_tensor_parallel_size": expert_tp_size(layout),
        "moe_token_dispatcher_type": "alltoall",
        "variable_seq_lengths": True,
        # Sums gradients over micro-batches and ranks, where the default averages them.
        "calculate_per_token_loss": True,
    }
    if config.training.recompute_activations:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
    return options


def _model_options(description: ModelDescription) -> _Options:
    hf_config = description.config
    return {
        "num_layers": 2 * len(description.layers),
        "hidden_size": hf_config.hidden_size,
        "ffn_hidden_size": getattr(hf_config, "intermediate_size", None),  # A model without dense layers may lack it.
        "num_attention_heads": hf_config.num_attention_heads,
        "num_query_groups": hf_config.num_key_value_heads,
        "kv_channels": head_size(hf_config),
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf_config.rms_norm_eps,
        "layernorm_zero_centered_gamma": description.zero_centered_norms,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": description.biases,
    }


def _attention_options(description: ModelDescription) -> _Options:
    attention = description.attention
    if isinstance(attention, LatentAttention):
        return {"apply_rope_fusion": False}  # The fused kernel does not take its interleaving.
    options: _Options = {
        "qk_layernorm": attention.qk_norm,
        "add_qkv_bias": attention.qkv_bias,
        "attention_output_gate": attention.output_gate,
    }
    if attention.window:
        options["window_size"] = (attention.window - 1, 0)
        # Despite its name, this says which layers have the window. It counts attention and MLP apart.
        options["window_attn_skip_freq"] = [int(layer.has_window) for layer in description.layers for _ in range(2)]
    return options


def _expert_options(experts: Experts, replays_routes: bool) -> _Options:
    options: _Options = {
        "num_moe_experts": experts.count,
        "moe_ffn_hidden_size": experts.size,
        "moe_router_topk": experts.per_token,
        "moe_router_pre_softmax": not experts.normalized,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_shared_expert_intermediate_size": experts.shared_size,
        "moe_grouped_gemm": HAVE_TE,
        "moe_permute_fusion": HAVE_TE,
        "moe_router_fusion": HAVE_TE and not replays_routes,  # The fused kernel chooses the experts itself.
    }
    if routing := experts.sigmoid_routing:
        options |= {
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": routing.scale,
            "moe_router_num_groups": routing.groups,
            "moe_router_group_topk": routing.groups_per_token,
            "moe_router_fusion": False,  # Only the unfused routing has been compared with transformers'.
        }
    if experts.clamp:
        options |= {
            "activation_func": quick_gelu,
            "activation_func_clamp_value": experts.clamp,
            "glu_linear_offset": 1.0,
        }
    return options
