"""Whether a model can be split as the spec says. Needs only its config, so it is known before any GPU is taken."""

from collections.abc import Iterator
from typing import Any

from nrl_api.errors import UserError, divisors, either
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.models import megatron_families, vision
from nrl_trainer.models.dimensions import head_size

_LAYOUT = "spec.training.parallelism"


def checked_config(spec: TrainingSpec, path: str) -> Any:
    """The config of the model in `path`. Raises `UserError` if the model cannot be split as the spec says."""
    from nrl_trainer.models import pretrained

    config = pretrained.read_config(spec.model, path)
    if problems := model_problems(spec, config):
        raise UserError(*problems)
    return config


def model_problems(spec: TrainingSpec, config: Any, *, with_engines: bool = True) -> list[str]:
    """Each names the values that would fit both the model and the hardware."""
    if spec.training.backend == "megatron" and (reason := megatron_families.unsupported_reason(config)):
        return [f"spec.training.backend: megatron cannot train {spec.model.name}: {reason}; use fsdp"]
    if config.model_type in vision.FAMILIES and spec.algorithm.critic.model:
        return [
            f"spec.algorithm.critic.model: {spec.model.name} takes images, and can only be its own critic; remove it"
        ]
    config = config.get_text_config()
    trainer = _megatron(spec, config) if spec.training.backend == "megatron" else _fsdp(spec, config)
    return [*trainer, *(_engine(spec, config) if with_engines and spec.has_engines else ())]


def _megatron(spec: TrainingSpec, config: Any) -> Iterator[str]:
    layout = spec.training.parallelism
    trainer = spec.cluster.trainer
    sparse = megatron_families.expert_layers(config)
    split = {"key-value heads": config.num_key_value_heads}
    if not all(sparse):
        split["MLP units"] = config.intermediate_size
    if any(sparse) and layout.expert == 1:
        split["units of an expert"] = config.moe_intermediate_size
    room = (trainer.ranks // (layout.pipeline * layout.context), trainer.gpus)
    yield from _divides(f"{_LAYOUT}.tensor", layout.tensor, split, *room)
    room = (trainer.ranks // (layout.tensor * layout.context), trainer.ranks // layout.expert)
    yield from _divides(f"{_LAYOUT}.pipeline", layout.pipeline, {"layers": config.num_hidden_layers}, *room)
    if any(sparse):
        experts = {"experts": config.num_experts}
        yield from _divides(f"{_LAYOUT}.expert", layout.expert, experts, trainer.ranks // layout.pipeline)
    elif layout.expert > 1:
        yield f"{_LAYOUT}.expert: {spec.model.name} has no experts; use 1"


def _fsdp(spec: TrainingSpec, config: Any) -> Iterator[str]:
    if (context := spec.training.parallelism.context) > 1:
        heads = {"attention heads": config.num_attention_heads}
        yield from _divides(f"{_LAYOUT}.context", context, heads, spec.cluster.trainer.ranks)


def _engine(spec: TrainingSpec, config: Any) -> Iterator[str]:
    """vLLM gives several workers the same key head where there are too few."""
    derives_heads = spec.rollout.engine == "vllm" and config.model_type == "qwen2"
    if derives_heads and head_size(config) * config.num_attention_heads != config.hidden_size:
        yield "spec.rollout.engine: vLLM would ignore this qwen2 model's head_dim; use transformers"
    if (size := spec.rollout.tensor_parallel) == 1:
        return
    heads = config.num_attention_heads
    gpus = (spec.cluster.rollout or spec.cluster.trainer).gpus
    keys = getattr(config, "num_key_value_heads", None) or heads
    fits = [each for each in divisors(heads, gpus) if keys % each == 0 or each % keys == 0]
    if size not in fits:
        yield (
            f"spec.rollout.tensorParallel: {size} does not fit the model's {heads} attention heads and {keys} "
            f"key-value heads; it may be {either(fits)}"
        )


def _divides(field: str, size: int, counts: dict[str, int], *room: int) -> Iterator[str]:
    if uneven := [f"{count} {what}" for what, count in counts.items() if count % size]:
        fits = either(divisors(*counts.values(), *room))
        yield f"{field}: {size} does not divide the model's {' and '.join(uneven)}; it may be {fits}"
