"""Checks that a model can be split as the spec says. That needs only its config, and so no GPU."""

from collections.abc import Iterator, Sequence
from typing import Any

from nrl_api.errors import UserError, divisors, either
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.models import architecture, megatron_families, vision
from nrl_trainer.models.dimensions import attention_shapes, head_size

_FIELD = "spec.training.parallelism"


def checked_config(spec: TrainingSpec, path: str) -> Any:
    """Returns the config of the model in `path`, or raises if the model cannot be split as the spec says."""
    from nrl_trainer.models import pretrained

    config = pretrained.read_config(spec.model, path)
    if problems := model_problems(spec, config):
        raise UserError(*problems)
    return config


def model_problems(spec: TrainingSpec, config: Any, *, with_engines: bool = True) -> list[str]:
    """Returns what does not fit the model. Each problem names the values that fit both it and the hardware."""
    if spec.training.backend == "megatron" and (reason := megatron_families.unsupported_reason(config)):
        return [f"spec.training.backend: megatron cannot train {spec.model.name}: {reason}; use fsdp"]
    if config.model_type in vision.FAMILIES and spec.algorithm.critic.model:
        return [
            f"spec.algorithm.critic.model: {spec.model.name} takes images, and can only be its own critic; remove it"
        ]
    if spec.training.parallelism.context > 1 and (reason := _context_parallel_obstacle(config)):
        return [f"{_FIELD}.context: the samples of {spec.model.name} cannot be split, since {reason}; use 1"]
    if with_engines and spec.training.freeze_router and not _has_routers(config):
        return [f"spec.training.freezeRouter: {spec.model.name} has no router that nrl knows; remove it"]
    config = config.get_text_config()
    backend_problems = _megatron_problems if spec.training.backend == "megatron" else _fsdp_problems
    problems = list(backend_problems(spec, config))
    if with_engines and spec.has_engines:
        problems += _engine_problems(spec, config)
    return problems


def _has_routers(config: Any) -> bool:
    from nrl_trainer.models import pretrained, routers

    return bool(routers.find(pretrained.build_meta_model(config)))


def _context_parallel_obstacle(config: Any) -> str | None:
    from nrl_trainer.models.pretrained import build_meta_model

    model = build_meta_model(config)
    return "it has recurrent layers" if architecture.recurrent_layers(model) else architecture.packing_obstacle(model)


def _megatron_problems(spec: TrainingSpec, config: Any) -> Iterator[str]:
    parallelism = spec.training.parallelism
    trainer = spec.cluster.trainer
    has_experts = megatron_families.expert_layers(config)
    tensor_counts = {"key-value heads": config.num_key_value_heads}
    if not all(has_experts):
        tensor_counts["MLP units"] = config.intermediate_size
    if any(has_experts) and parallelism.expert == 1:
        tensor_counts["units of an expert"] = config.moe_intermediate_size
    hardware = (trainer.ranks // (parallelism.pipeline * parallelism.context), trainer.gpus)
    yield from _divisibility_problems(f"{_FIELD}.tensor", parallelism.tensor, tensor_counts, hardware)
    hardware = (trainer.ranks // (parallelism.tensor * parallelism.context), trainer.ranks // parallelism.expert)
    yield from _divisibility_problems(
        f"{_FIELD}.pipeline", parallelism.pipeline, {"layers": config.num_hidden_layers}, hardware
    )
    if any(has_experts):
        experts = {"experts": config.num_experts}
        yield from _divisibility_problems(
            f"{_FIELD}.expert", parallelism.expert, experts, [trainer.ranks // parallelism.pipeline]
        )
    elif parallelism.expert > 1:
        yield f"{_FIELD}.expert: {spec.model.name} has no experts; use 1"


def _fsdp_problems(spec: TrainingSpec, config: Any) -> Iterator[str]:
    if (context := spec.training.parallelism.context) > 1:
        heads = {"attention heads": config.num_attention_heads}
        yield from _divisibility_problems(f"{_FIELD}.context", context, heads, [spec.cluster.trainer.ranks])


def _engine_problems(spec: TrainingSpec, config: Any) -> Iterator[str]:
    derives_heads = spec.rollout.engine == "vllm" and config.model_type == "qwen2"
    if derives_heads and head_size(config) * config.num_attention_heads != config.hidden_size:
        yield "spec.rollout.engine: vLLM would ignore this qwen2 model's head_dim; use transformers"
    size = spec.rollout.tensor_parallel
    if size == 1:
        return
    gpus = (spec.cluster.rollout or spec.cluster.trainer).gpus
    for heads, kv_heads in sorted({(layer.heads, layer.kv_heads) for layer in attention_shapes(config)}):
        # vLLM gives several workers the same key-value head where there are too few.
        valid_sizes = [
            divisor for divisor in divisors(heads, gpus) if kv_heads % divisor == 0 or divisor % kv_heads == 0
        ]
        if size not in valid_sizes:
            yield (
                f"spec.rollout.tensorParallel: {size} does not fit the model's {heads} attention heads and {kv_heads} "
                f"key-value heads; it may be {either(valid_sizes)}"
            )


def _divisibility_problems(field: str, size: int, counts: dict[str, int], hardware: Sequence[int]) -> Iterator[str]:
    """Yields a problem unless `size` divides all `counts`. The sizes that it suggests divide `hardware` too."""
    if uneven := [f"{count} {what}" for what, count in counts.items() if count % size]:
        valid_sizes = either(divisors(*counts.values(), *hardware))
        yield f"{field}: {size} does not divide the model's {' and '.join(uneven)}; it may be {valid_sizes}"
