"""Models of known shapes, with random weights. Speed depends on the shape alone."""

import fcntl
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_QWEN = {"vocab_size": 151936, "tie_word_embeddings": True, "num_hidden_layers": 28, "max_position_embeddings": 32768}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen2.5-1.5b": _QWEN
    | {
        "model_type": "qwen2",
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
    },
    "qwen3-0.6b": _QWEN
    | {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "qwen3-30b-a3b-three-layers": _QWEN
    | {
        "model_type": "qwen3_moe",
        "tie_word_embeddings": False,
        "num_hidden_layers": 3,  # Of 48, so that it trains on one GPU.
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "tiny": {
        "model_type": "qwen2",
        "vocab_size": 256,
        "tie_word_embeddings": True,
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
}


def random_model(folder: Path, shape: str) -> Path:
    """Returns the folder of its config and its bfloat16 weights. Parts that ask at the same time make it only once."""
    path = folder / f"random-{shape}"
    with (folder / f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (path / "model.safetensors").exists():
            torch.manual_seed(0)
            # A CPU takes many seconds to draw a billion numbers.
            with torch.device("cuda" if torch.cuda.is_available() and shape != "tiny" else "cpu"):
                model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape]), dtype=torch.bfloat16)
            model.save_pretrained(path)
    return path
