"""Checks that a model can be split as the spec says. That needs only its config, and so no GPU."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from nrl_api.errors import UserError, divisors, either
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.engines import fp8_support, vllm_support
from nrl_trainer.models import architecture, lora, remote_code, vision
from nrl_trainer.models.dimensions import attention_shapes, head_size
from nrl_trainer.models.megatron import registry
from nrl_trainer.models.megatron.description import ModelDescription
from nrl_trainer.models.megatron.stages import layers_by_stage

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
    if spec.training.backend == "megatron" and remote_code.model_class(config):
        return [f"{remote_code.FIELD}: megatron cannot run the model's own code; remove this field, or use fsdp"]
    if spec.training.backend == "megatron" and (reason := registry.unsupported_reason(config)):
        return [f"spec.training.backend: megatron cannot train {spec.model.name}: {reason}; use fsdp"]
    if config.model_type in vision.FAMILIES and spec.algorithm.critic.model:
        return [
            f"spec.algorithm.critic.model: {spec.model.name} takes images, and can only be its own critic; remove it"
        ]
    if spec.training.parallelism.context > 1 and (reason := _context_parallel_obstacle(spec, config)):
        return [f"{_FIELD}.context: the samples of {spec.model.name} cannot be split, since {reason}; use 1"]
    if with_engines and spec.training.freeze_router and not _has_routers(config):
        return [f"spec.training.freezeRouter: {spec.model.name} has no router that nrl knows; remove it"]
    if with_engines and (fp8_problem := fp8_support.problem(spec, config)):
        return [fp8_problem]
    if with_engines and (vllm_problem := vllm_support.problem(spec, config.model_type)):
        return [vllm_problem]
    backend_problems = _megatron_problems if spec.training.backend == "megatron" else _fsdp_problems
    problems = list(backend_problems(spec, config))
    if with_engines and spec.has_engines:
        problems += _engine_problems(spec, config.get_text_config())
    return problems


def _has_routers(config: Any) -> bool:
    from nrl_trainer.models import pretrained, routers

    return bool(routers.find(pretrained.build_meta_model(config)))


def _context_parallel_obstacle(spec: TrainingSpec, config: Any) -> str | None:
    from nrl_trainer.models.pretrained import build_meta_model

    if spec.training.backend == "megatron":
        return registry.describe(config).context_parallel_obstacle
    model = build_meta_model(config)
    return "it has recurrent layers" if architecture.recurrent_layers(model) else architecture.packing_obstacle(model)


def _megatron_problems(spec: TrainingSpec, config: Any) -> Iterator[str]:
    parallelism = spec.training.parallelism
    trainer = spec.cluster.trainer
    description = registry.describe(config)
    hardware = (trainer.ranks // (parallelism.pipeline * parallelism.context), trainer.gpus)
    tensor_counts = _counts_split_by_tensor(description, splits_experts=parallelism.expert == 1)
    yield from _divisibility_problems(f"{_FIELD}.tensor", parallelism.tensor, tensor_counts, hardware)
    yield from _pipeline_problems(spec, config, len(description.layers))
    if description.experts and description.has_experts:
        experts = {"experts": description.experts.count}
        yield from _divisibility_problems(
            f"{_FIELD}.expert", parallelism.expert, experts, [trainer.ranks // parallelism.pipeline]
        )
        if description.biases and parallelism.tensor > 1 and parallelism.expert == 1:
            yield (
                f"{_FIELD}.tensor: it cannot split the experts of {spec.model.name}, since they have biases; "
                "set expert above 1 too, or use 1"
            )
    elif parallelism.expert > 1:
        yield f"{_FIELD}.expert: {spec.model.name} has no experts; use 1"


def _counts_split_by_tensor(description: ModelDescription, *, splits_experts: bool) -> dict[str, int]:
    counts = {"key-value heads": description.config.num_key_value_heads}
    if description.delta_net and description.has_delta_nets:
        counts["key heads of a delta net"] = description.delta_net.key_heads
    if not all(layer.has_experts for layer in description.layers):
        counts["MLP units"] = description.config.intermediate_size
    if description.experts and description.has_experts:
        if splits_experts:
            counts["units of an expert"] = description.experts.size
        if description.experts.shared_size:
            counts["units of a shared expert"] = description.experts.shared_size
    return counts


def _pipeline_problems(spec: TrainingSpec, config: Any, num_layers: int) -> Iterator[str]:
    parallelism = spec.training.parallelism
    if parallelism.pipeline > num_layers:
        ranks = spec.cluster.trainer.ranks
        sizes = divisors(ranks // (parallelism.tensor * parallelism.context), ranks // parallelism.expert)
        valid_sizes = either([size for size in sizes if size <= num_layers])
        problem = f"{parallelism.pipeline} stages are more than the model's {num_layers} layers"
        yield f"{_FIELD}.pipeline: {problem}; it may be {valid_sizes}"
    elif parallelism.stages > num_layers:
        problem = f"{parallelism.stages} stages in all are more than the model's {num_layers} layers"
        yield f"{_FIELD}.virtualStages: {problem}; it may be at most {num_layers // parallelism.pipeline}"
    elif spec.model.lora and parallelism.stages > 1:
        from nrl_trainer.models.pretrained import build_meta_model

        targets = lora.target_names(spec.model.lora, lora.adaptable_layers(build_meta_model(config)))
        adapted_layers = {int(layer) for name in targets for layer in re.findall(r"layers\.(\d+)\.", name)}
        if idle := [stage for stage in layers_by_stage(num_layers, parallelism) if adapted_layers.isdisjoint(stage)]:
            yield (
                f"spec.model.lora.targets: the pipeline stage of layers {idle[0][0]} to {idle[0][-1]} would have "
                "nothing to train; add a target there, or use fewer stages"
            )


def _fsdp_problems(spec: TrainingSpec, config: Any) -> Iterator[str]:
    if (context := spec.training.parallelism.context) > 1:
        heads = {"attention heads": config.get_text_config().num_attention_heads}
        yield from _divisibility_problems(f"{_FIELD}.context", context, heads, [spec.cluster.trainer.ranks])


def _engine_problems(spec: TrainingSpec, config: Any) -> Iterator[str]:
    derives_heads = spec.rollout.engine == "vllm" and config.model_type == "qwen2"
    if derives_heads and head_size(config) * config.num_attention_heads != config.hidden_size:
        yield "spec.rollout.engine: vLLM would ignore this qwen2 model's head_dim; use transformers"
    if spec.rollout.engine == "vllm" and config.model_type == "gpt_oss" and config.rms_norm_eps != 1e-5:
        yield "spec.rollout.engine: vLLM would ignore this gpt_oss model's rms_norm_eps; use transformers"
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
