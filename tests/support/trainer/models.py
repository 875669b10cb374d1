"""A tiny model of each family that Megatron trains, with what is awkward about it."""

from functools import cache

import torch
from safetensors.torch import load_file, save_file

from tests.support.common import tiny_model

# Padded to 256 under tensor parallelism, so that the second rank has tokens and padding.
VOCABULARY = 200
_SPLITTABLE = {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "intermediate_size": 128}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0} | settings}


_SHORT = {"original_max_position_embeddings": 64}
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
}
FAMILIES = list(MODELS)[:4]


@cache
def build(folder, name):
    """Returns the model's folder. Its norms and biases get noise, since ones and zeros would hide a mix-up of them."""
    family, settings = MODELS[name]
    path = tiny_model(folder / name, family, **_SPLITTABLE | settings)
    weights = {key: weight.clone() for key, weight in load_file(path / "model.safetensors").items()}
    for weight in weights.values():
        if weight.dim() == 1:
            weight += 0.2 * torch.randn_like(weight)
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    return path
