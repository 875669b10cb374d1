"""A tiny model of each family that Megatron trains, with what is awkward about it."""

import shutil
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests.support.common import tiny_model
from tests.support.trainer import vision_models

# Padded to 256 under tensor parallelism, so that the second rank has tokens and padding.
VOCABULARY = 200
_SPLITTABLE = {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "intermediate_size": 128}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0} | settings}


_SHORT = {"original_max_position_embeddings": 64}
_SIGMOID_ROUTING = {
    "num_hidden_layers": 3,  # So that two pipeline stages are uneven.
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
}
_GROUPS = {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}
_LATENT = {"kv_lora_rank": 24, "qk_nope_head_dim": 12, "v_head_dim": 20, "num_key_value_heads": 4}
_LATENT |= {"qk_rope_head_dim": 8, "head_dim": 8}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
_DELTA_NET |= {"linear_value_head_dim": 12, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 48}
MODELS = {
    "llama": (
        "llama",
        {"tie_word_embeddings": True} | _rope("llama3", low_freq_factor=1, high_freq_factor=4, **_SHORT),
    ),
    "qwen2": ("qwen2", {"hidden_size": 128}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "llama-linear": ("llama", _rope("linear")),
    "llama-yarn": ("llama", _rope("yarn", **_SHORT)),
    "llama-dynamic": ("llama", _rope("dynamic")),
    "small-vocabulary": ("llama", {"vocab_size": 43}),
    "some-experts": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "one-key-head": ("qwen3", {"num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 16}),
    "short-window": ("mistral", {"sliding_window": 4}),
    "five-layers": ("llama", {"num_hidden_layers": 5, "tie_word_embeddings": True}),
    "nine-layers": ("qwen3", {"num_hidden_layers": 9}),
    "four-layers-of-experts": ("glm4_moe", _SIGMOID_ROUTING | {"num_hidden_layers": 4}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 5}),
    "deepseek_v3": (
        "deepseek_v3",
        _SIGMOID_ROUTING
        | _GROUPS
        | _LATENT
        | {"q_lora_rank": 16, "n_shared_experts": 2}
        | _rope("yarn", mscale=1.0, mscale_all_dim=0.7, **_SHORT),
    ),
    "glm4_moe": ("glm4_moe", _SIGMOID_ROUTING | {"attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", _SIGMOID_ROUTING | _LATENT | {"q_lora_rank": None, "rope_interleave": False}),
    # For the GPU bundle, whose transformers 5.17 ignores `swiglu_limit`.
    "gpt_oss-usual-limit": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}
        | _rope("yarn", truncate=False, **_SHORT),
    ),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4, "swiglu_limit": 1.0}
        | _rope("yarn", truncate=False, **_SHORT),
    ),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERT),
    "qwen3_5_text": ("qwen3_5_text", _DELTA_NET | {"tie_word_embeddings": True}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _DELTA_NET | _SHARED_EXPERT),
}
# These have a vision tower. The second is stored with its experts stacked, as the published files are.
WRAPPERS = ["qwen3_5", "qwen3_5_moe"]
DENSE_FAMILIES = ["llama", "qwen2", "qwen3", "short-window", "qwen3_5_text", "qwen3_5"]
EXPERT_FAMILIES = ["qwen3_moe", "mixtral", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "gpt_oss", "qwen3_next"]
EXPERT_FAMILIES += ["qwen3_5_moe_text", "qwen3_5_moe"]
FAMILIES = DENSE_FAMILIES + EXPERT_FAMILIES  # A model of each type.


def model_type(name):
    return name if name in WRAPPERS else MODELS[name][0]


def of_trained_weights(tensors):
    """Leaves out the routers' biases and a vision tower."""
    return {
        name: tensor for name, tensor in tensors.items() if "correction_bias" not in name and ".visual." not in name
    }


@cache
def build(folder, name):
    """Returns the model's folder. Its norms and biases get noise, since ones and zeros would hide a mix-up of them."""
    if name in WRAPPERS:
        path = _wrapper(folder / name, name)
    else:
        family, settings = MODELS[name]
        path = tiny_model(folder / name, family, **_SPLITTABLE | settings)
    weights = {key: weight.clone() for key, weight in load_file(path / "model.safetensors").items()}
    for key, weight in weights.items():
        if key.endswith("A_log"):  # Or a delta net would forget at once, and state that leaks would not show.
            weight -= 4
        if weight.dim() == 1 or key.endswith("_bias"):
            weight += 0.2 * torch.randn_like(weight)
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    return path


def _wrapper(folder, model_type):
    source = vision_models.build(folder / "unsplittable", model_type)
    config = AutoConfig.from_pretrained(source)
    config.text_config.update({"num_attention_heads": 4, "num_key_value_heads": 2})
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = model_type == "qwen3_5"
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder, save_original_format=False)
    AutoProcessor.from_pretrained(source).save_pretrained(folder)
    shutil.rmtree(source.parent)
    return folder
