"""Tiny random models of many types, with the packing that FSDP2 should choose for each.

Windows, chunks and sparse selections are shorter than the tests' samples, so that they take effect.
"""

import dataclasses
from functools import cache
from typing import NamedTuple

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from nrl_trainer.backends.protocol import Packing
from tests.support.common import tiny_tokenizer
from tests.support.trainer import vision_models

# A config gets each of these that it has a field for.
_SMALL = (
    {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "initializer_range": 0.1}
    | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 256}
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    | {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 256, "ffn_dim": 96, "rotary_dim": 16}
    | {"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 32, "shared_intermediate_size": 32}
    | {"moe_shared_expert_intermediate_size": 32, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    # MLA's latent has the real size, since vLLM takes no other.
    | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 24}
    | {"index_topk": 4, "index_head_dim": 96, "index_n_heads": 16}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"mamba_n_heads": 4, "mamba_num_heads": 4, "mamba_head_dim": 32, "mamba_d_ssm": 128, "n_groups": 1}
    | {"mamba_d_state": 8, "ssm_state_size": 8, "state_size": 8, "mamba_chunk_size": 8, "chunk_size": 8}
    | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 16}
)
_WINDOW = {"sliding_window": 4}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SHORT_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_MLA = {"num_key_value_heads": 2, "head_dim": 64}
_SIGMOID_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # Only vLLM reads these.
_SHARED_KEYS = _WINDOW | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_GEMMA3N = _SHARED_KEYS | {"laurel_rank": 8, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]}
_GEMMA4 = _SHARED_KEYS | {"global_head_dim": 64, "final_logit_softcapping": 2.0, "pad_token_id": 2}
_LLAMA4 = {"intermediate_size_mlp": 96, "attention_chunk_size": 4, "no_rope_layer_interval": 2, "floor_scale": 4}
_SCALED_QUERIES = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 32.0, "original_max_position_embeddings": 8}
_SCALED_QUERIES |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = _TOWER | {"image_size": 16, "patch_size": 4}


class ModelType(NamedTuple):
    packing: Packing
    settings: dict = {}  # noqa: RUF012 - never changed


def _shared(**settings):
    return ModelType(Packing.SHARED_PROMPTS, settings)


def _packed(**settings):
    return ModelType(Packing.PACKED, settings)


def _unpacked(**settings):
    return ModelType(Packing.NONE, settings)


def _text(model_type, **settings):
    """Returns the settings of a tiny model of this type."""
    fields = {field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type])}
    return {"model_type": model_type} | {name: value for name, value in _SMALL.items() if name in fields} | settings


MODEL_TYPES = {
    "apertus": _shared(),
    "bamba": _packed(attn_layer_indices=[1]),
    "bloom": _unpacked(),
    "cohere": _shared(logit_scale=0.5),
    "cohere2": _shared(**_ALTERNATING),
    "deepseek_v2": _shared(**_MLA),
    "deepseek_v3": _shared(**_MLA, **_SIGMOID_ROUTING, n_group=2),
    "deepseek_v32": _unpacked(**_MLA),
    "deepseek_v4": _unpacked(
        **_WINDOW,
        layer_types=["compressed_sparse_attention", "heavily_compressed_attention"],
        compress_rates={"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        mlp_layer_types=["hash_moe", "moe"],
        o_groups=2,
        o_lora_rank=16,
    ),
    "ernie4_5_moe": _shared(moe_num_experts=4, moe_k=2),
    "exaone4": _shared(**_ALTERNATING),
    "falcon": _unpacked(),
    "falcon_h1": _packed(lm_head_multiplier=0.5),
    "gemma": _shared(),
    "gemma2": _shared(**_ALTERNATING, attn_logit_softcapping=0.5, final_logit_softcapping=2.0),
    "gemma3": _shared(),
    "gemma3_text": _shared(**_ALTERNATING),
    "gemma3n": _shared(
        text_config=_text("gemma3n_text", **_GEMMA3N),
        vision_config={"architecture": "mobilenetv5_300m_enc", "model_args": {"channel_multiplier": 0.05}},
        audio_config={"hidden_size": 32, "conf_num_hidden_layers": 1, "conf_num_attention_heads": 2},
    ),
    "gemma3n_text": _shared(**_GEMMA3N),
    "gemma4": _shared(
        text_config=_text("gemma4_text", **_GEMMA4, enable_moe_block=True, top_k_experts=2),
        vision_config=_TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "gemma4_text": _shared(**_GEMMA4, enable_moe_block=True, top_k_experts=2),
    "glm4": _shared(),
    "glm4_moe": _shared(head_dim=32),
    "glm4_moe_lite": _shared(**_MLA, **_SIGMOID_ROUTING, first_k_dense_replace=1),
    "glm_moe_dsa": _unpacked(**_MLA),
    "gpt2": _shared(),
    "gpt_bigcode": _shared(),
    "gpt_neox": _shared(),
    "gpt_oss": _shared(**_ALTERNATING, num_attention_heads=4, num_key_value_heads=2, intermediate_size=128),
    "gptj": _unpacked(),
    "granite": _shared(logits_scaling=4.0),
    "granitemoe": _shared(),
    "granitemoehybrid": _packed(**_HYBRID),
    "hyperclovax": _unpacked(logits_scaling=4.0),
    "idefics3": _shared(),
    "jamba": _packed(attn_layer_period=2, attn_layer_offset=1),
    "kimi_k25": _shared(
        text_config=_text("deepseek_v3", **_MLA, **_SIGMOID_ROUTING),
        vision_config=_TOWER | {"pos_emb_height": 4, "pos_emb_width": 4},
        projection_hidden_size=32,
    ),
    "lfm2": _packed(**_SHORT_CONVOLUTION, conv_dim=64, block_dim=64),  # Only vLLM reads the two widths.
    "lfm2_moe": _packed(**_SHORT_CONVOLUTION, num_dense_layers=1),
    "llama": _shared(),
    "llama4": _unpacked(
        text_config=_text("llama4_text", **_LLAMA4),
        vision_config=_PATCHES | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "llama4_text": _unpacked(**_LLAMA4),
    "mamba": _packed(),
    "mamba2": _packed(num_heads=4),
    "minimax": _unpacked(block_size=4),
    "minimax_m2": _shared(rotary_dim=32, scoring_func="sigmoid", use_routing_bias=True),  # Only vLLM reads these.
    "ministral3": _shared(rope_parameters=_SCALED_QUERIES),
    "mistral": _shared(**_WINDOW),
    "mistral3": _shared(text_config=_text("mistral"), vision_config=_PATCHES | {"head_dim": 16}),
    "mixtral": _shared(),
    "nemotron": _unpacked(),
    "nemotron_h": _packed(layers_block_type=["linear_attention", "moe", "full_attention", "mlp"], time_step_min=0.05),
    "olmo2": _shared(),
    "olmo3": _shared(**_ALTERNATING),
    "olmoe": _shared(),
    "opt": _shared(word_embed_proj_dim=32, init_std=0.1),
    "phi": _shared(),
    "phi3": _shared(),
    "phimoe": _shared(),
    "qwen2": _shared(),
    "qwen2_5_vl": _shared(),
    "qwen2_moe": _shared(),
    "qwen2_vl": _shared(),
    "qwen3": _shared(),
    "qwen3_5": _packed(),
    "qwen3_5_moe": _packed(),
    "qwen3_5_moe_text": _packed(**_HYBRID),
    "qwen3_5_text": _packed(**_HYBRID),
    "qwen3_moe": _shared(),
    "qwen3_next": _packed(**_HYBRID),
    "qwen3_vl": _shared(),
    "qwen3_vl_moe": _shared(),
    "seed_oss": _shared(),
    "smollm3": _shared(no_rope_layer_interval=2),
    "stablelm": _unpacked(),
    "starcoder2": _shared(**_WINDOW),
}


# Those that vLLM is tested with, as it takes weight updates: in a whole local run, or beside a trainer.
VLLM_IN_A_RUN = ["deepseek_v3", "gemma3", "gpt_oss", "qwen3_5", "qwen3_5_moe"]
VLLM_BESIDE_A_TRAINER = [
    "cohere2",
    "ernie4_5_moe",
    "gemma2",
    "gemma4",
    "glm4_moe",
    "glm4_moe_lite",
    "lfm2",
    "llama4",
    "llama4_text",
    "minimax_m2",
    "ministral3",
    "mistral3",
    "mixtral",
    "qwen3_next",
]


def auto_class(model_type):
    is_multimodal = model_type in vision_models.FAMILIES or "text_config" in MODEL_TYPES[model_type].settings
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


@cache
def build(folder, model_type):
    """Returns the model's folder."""
    if model_type in vision_models.FAMILIES:
        return vision_models.build(folder, model_type)
    settings = _text(model_type, **MODEL_TYPES[model_type].settings)
    del settings["model_type"]
    torch.manual_seed(0)
    model = auto_class(model_type).from_config(CONFIG_MAPPING[model_type](**settings))
    for name, weight in model.state_dict().items():
        if weight.dim() == 1 or name.endswith("bias"):  # Ones and zeros would hide a mix-up of norms or biases.
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder / model_type)
    tiny_tokenizer().save_pretrained(folder / model_type)
    return folder / model_type
