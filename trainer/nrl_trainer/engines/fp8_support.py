"""Which models vLLM can serve in FP8 while it takes weight updates."""

from typing import Any

from nrl_api.errors import divisors, either
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.models.dimensions import head_size, num_experts

# vLLM quantizes a layer again only if its model passes each weight to the layer's own loader, which GPT-OSS's does not.
# These families are built of the layers that the tests update in FP8.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
_BLOCK_SIZE = 128
_FIELD = "spec.rollout.quantization"


def problem(spec: TrainingSpec, config: Any) -> str | None:
    """Returns why the run's engines cannot serve this model in FP8, or None if they can or need not."""
    if not spec.rollout.quantization:
        return None
    if config.model_type not in FAMILIES:
        return f"{_FIELD}: fp8 works for {', '.join(FAMILIES)}, and this model is {config.model_type}; remove it"
    # vLLM's kernels take whole blocks of inputs. It would pad experts, but then hold all layers until an update ends.
    split_widths = {"attention output": config.num_attention_heads * head_size(config)}
    if num_experts(config):
        split_widths["moe_intermediate_size"] = config.moe_intermediate_size
    if not num_experts(config) or config.mlp_only_layers or config.decoder_sparse_step > 1:
        split_widths["intermediate_size"] = config.intermediate_size
    for name, width in ({"hidden_size": config.hidden_size} | split_widths).items():
        if width % _BLOCK_SIZE:
            return (
                f"{_FIELD}: fp8 needs widths in blocks of {_BLOCK_SIZE}, and the model's {name} is {width}; remove it"
            )
    valid_sizes = divisors(*(width // _BLOCK_SIZE for width in split_widths.values()))
    if spec.rollout.tensor_parallel not in valid_sizes:
        return (
            f"spec.rollout.tensorParallel: {spec.rollout.tensor_parallel} would split this model's fp8 blocks of "
            f"{_BLOCK_SIZE}; it may be {either(valid_sizes)}, or remove {_FIELD}"
        )
    return None
