"""Whether a LoRA run's engines apply its adapter themselves, or must be sent the merged weights."""

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.engines import engine_args

VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The sizes of vLLM's slot for an adapter.
# vLLM accepts adapters for more models than it applies them to in full: latent attention, for one, reads some layers'
# weights directly. So a family is listed only once a test holds its log-probs against PEFT's.
VLLM_FAMILIES = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma",
    "gemma3_text",
    "granite",
    "phi3",
    "olmo2",
    "olmo3",
    "smollm3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "idefics3",
    "gemma3",
)


def why_merged(spec: TrainingSpec, model_type: str, precision: str) -> str | None:
    """Why the engines of a run with LoRA cannot take the adapter, or None if they can."""
    assert spec.model.lora
    if spec.rollout.engine != "vllm":
        return None
    if model_type not in VLLM_FAMILIES:
        return f"vLLM is not known to apply an adapter to every layer of {model_type}"
    if spec.model.lora.rank > VLLM_RANKS[-1]:
        return f"vLLM takes no adapter of a rank above {VLLM_RANKS[-1]}"
    if precision == "float32" and (spec.cluster.rollout or spec.cluster.trainer).gpus:
        return "vLLM's GPU kernels for adapters take no float32"
    # With another loader the engine may lack the base weights, and another implementation has other layers.
    compatible_values = {"enable_lora": (True,), "load_format": ("auto", "safetensors"), "model_impl": ("auto", "vllm")}
    return engine_args.conflict(spec.rollout, compatible_values)


def takes_adapter(spec: TrainingSpec, model_type: str, precision: str) -> bool:
    """Whether the engines keep the base weights, and a sync sends only the adapter."""
    return bool(spec.model.lora) and spec.has_train_workers and not why_merged(spec, model_type, precision)


def vllm_rank(rank: int) -> int:
    """The smallest slot that holds an adapter of `rank`."""
    return next(size for size in VLLM_RANKS if size >= rank)
