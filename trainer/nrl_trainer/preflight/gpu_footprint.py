"""Estimates the bytes that a run keeps on each GPU, by arithmetic on the model's shape."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.engines import lora_support
from nrl_trainer.models import lora
from nrl_trainer.models.megatron.stages import layers_by_stage
from nrl_trainer.preflight.model_shape import ModelShape

if TYPE_CHECKING:
    from nrl_trainer.backends.protocol import MemoryPlan

OVERHEAD = 2 * 2**30  # CUDA's context, NCCL's buffers and a slice of logits.
_VLLM_SCRATCH = 6 * 2**30  # Its activations, the logits of a full batch, and its CUDA graphs.


@dataclass(frozen=True)
class GpuNeed:
    """The bytes that something needs of each GPU."""

    least: float  # The tensors that are certainly there at the same time.
    likely: float  # The probable peak.
    gpu_fraction: float = 1  # How much of the GPU it may use.


def trainer_need(spec: TrainingSpec, shape: ModelShape, plan: "MemoryPlan | None" = None) -> GpuNeed:
    """Returns a training worker's need under `plan`, or without one under the plan that takes the least memory.

    With `training.offload`, a policy and a critic are never on the GPU together, nor are Adam's moments and the
    activations.
    """
    offload = spec.training.offload
    policy_adapters = adapter_parameters(spec, shape)
    models = [(shape, policy_adapters)]
    if spec.algorithm.has_critic:
        models.append((shape.critic or shape, 0))
    shards = spec.cluster.trainer.ranks // (plan.replicas if plan else 1)
    states = []  # What each model holds between steps.
    peaks = []  # What comes on top of that at times, of which only one at once.
    for model, adapters in models:
        if spec.training.backend == "megatron":
            state = _megatron_state(spec, model, adapters)
            transient = 0.0
        else:
            state = _fsdp_state(spec, model, adapters) / shards
            transient = _fsdp_transient(spec, model, adapters, plan)
        offloaded_moments = 8 * (adapters or model.parameters) / shards if offload else 0
        states.append(state)
        peaks.append(max(0, transient + _activations(spec, model) - offloaded_moments))
    least = max(states) if offload else sum(states)
    if plan and plan.reference_on_device:
        reference = 4 * (policy_adapters or shape.parameters) / shards
        least += reference
        peaks.append(reference)  # The policy's weights are kept aside during the reference's pass.
    return GpuNeed(least, least + max(peaks) + OVERHEAD)


def engine_gpu_share(spec: TrainingSpec) -> float:
    """Returns vLLM's `gpu_memory_utilization`, for an engine that has the GPU to itself while it generates."""
    from nrl_trainer.engines.vllm.engine import GPU_SHARE_ALONE, GPU_SHARE_COLOCATED

    default = GPU_SHARE_ALONE if spec.cluster.rollout else GPU_SHARE_COLOCATED
    share = (spec.rollout.engine_args or {}).get("gpu_memory_utilization", default)
    return share if isinstance(share, int | float) and share > 0 else 1


def engine_need(spec: TrainingSpec, shape: ModelShape) -> GpuNeed:
    """Returns an engine's need. vLLM needs a cache for one sample of full length, and transformers for a group."""
    arguments = spec.rollout.engine_args or {}
    weights = _engine_weights(spec, shape)
    kv_cache = _kv_cache_per_sample(spec, shape)
    if spec.rollout.engine != "vllm":
        return GpuNeed(weights, weights + kv_cache * spec.algorithm.group_size + OVERHEAD)
    # With a cache of a stated size, vLLM does not keep to its fraction.
    fraction = 1 if "kv_cache_memory_bytes" in arguments else engine_gpu_share(spec)
    offloads_weights = any("offload" in name for name in arguments)
    likely = weights + kv_cache + _quantizing_bytes(spec, shape) + OVERHEAD
    return GpuNeed(0 if offloads_weights else weights, likely, fraction)


def resident_engine_bytes(spec: TrainingSpec, shape: ModelShape, gpu_bytes: int) -> float:
    """Returns what a colocated engine must be left with for it to stay on the GPU while the trainer learns.

    That includes a cache for all of its samples of a step at full length, or else half the cache that it would have if
    the trainer were offloaded. With less, it would lose more time than offloading takes.
    """
    from nrl_trainer.engines.vllm.engine import GPU_SHARE_COLOCATED

    if spec.rollout.engine != "vllm":
        return engine_need(spec, shape).likely
    arguments = spec.rollout.engine_args or {}
    fixed = _engine_weights(spec, shape) + _VLLM_SCRATCH + _quantizing_bytes(spec, shape)
    if isinstance(stated_cache := arguments.get("kv_cache_memory_bytes"), int | float):
        return fixed + stated_cache + OVERHEAD
    if isinstance(fraction := arguments.get("gpu_memory_utilization"), int | float):
        return fraction * gpu_bytes + OVERHEAD
    engines = spec.cluster.trainer.ranks // spec.rollout.tensor_parallel
    samples = math.ceil(spec.training.batch_size / engines) * spec.algorithm.group_size
    per_sample = _kv_cache_per_sample(spec, shape)
    kv_cache = min(samples * per_sample, (GPU_SHARE_COLOCATED * gpu_bytes - fixed) / 2)
    return fixed + max(kv_cache, per_sample) + OVERHEAD


def sync_need(spec: TrainingSpec, shape: ModelShape) -> GpuNeed:
    """Returns the need of a colocated weight sync, during which the GPU has the trainer's and the engine's weights."""
    width = _bytes_per_number(spec)
    adapters = adapter_parameters(spec, shape)
    trained_weights = 4 * (adapters or shape.parameters) / spec.cluster.trainer.ranks
    weights = trained_weights + frozen_bytes(spec, shape) + engine_need(spec, shape).least
    bucket_size = in_bytes(spec.rollout.weight_sync.bucket_size)
    largest_tensor = width * shape.embedding
    if sends_adapter(spec, shape):
        # An engine that wakes reads its base weights again, each into a copy first.
        transient = max(min(bucket_size, width * adapters), largest_tensor)
    else:
        transient = max(bucket_size, largest_tensor) + 4 * adapters  # To be merged, adapters are gathered in full.
    return GpuNeed(weights, weights + transient + _quantizing_bytes(spec, shape) + 2 * OVERHEAD)


def frozen_bytes(spec: TrainingSpec, shape: ModelShape) -> float:
    """Returns a rank's bytes of the weights under LoRA's adapters. Megatron's data-parallel ranks each have a copy."""
    if not spec.model.lora:
        return 0
    if spec.training.backend == "megatron":
        return _bytes_per_number(spec) * max(on_rank for on_rank, _ in _megatron_parameters(spec, shape))
    return _bytes_per_number(spec) * shape.parameters / spec.cluster.trainer.ranks


def sends_adapter(spec: TrainingSpec, shape: ModelShape) -> bool:
    """Whether the engines hold an adapter in addition to the base weights."""
    return lora_support.takes_adapter(spec, shape.model_type, spec.model.dtype)


def adapter_parameters(spec: TrainingSpec, shape: ModelShape) -> int:
    """Returns the number of parameters that LoRA trains, or 0 without it."""
    settings = spec.model.lora
    if not settings:
        return 0
    targets = lora.target_names(settings, shape.lora_dimensions)
    return settings.rank * sum(shape.lora_dimensions[name] for name in targets)


def engine_adapter_parameters(spec: TrainingSpec, shape: ModelShape) -> int:
    """Returns the number of parameters that an engine reserves for an adapter. vLLM pads its rank."""
    settings = spec.model.lora
    if not (settings and sends_adapter(spec, shape)):
        return 0
    padded_rank = lora_support.vllm_rank(settings.rank) if spec.rollout.engine == "vllm" else settings.rank
    return adapter_parameters(spec, shape) // settings.rank * padded_rank


def _bytes_per_number(spec: TrainingSpec) -> int:
    return 4 if spec.model.dtype == "float32" else 2


def _engine_weights(spec: TrainingSpec, shape: ModelShape) -> float:
    parameters = shape.parameters + engine_adapter_parameters(spec, shape)
    size = _bytes_per_number(spec) * parameters
    if spec.rollout.quantization:  # The layers then take one byte for a number. Their scales are negligible.
        size -= (_bytes_per_number(spec) - 1) * (shape.parameters - shape.outside_layers)
    return size / spec.rollout.tensor_parallel


def _quantizing_bytes(spec: TrainingSpec, shape: ModelShape) -> float:
    """Returns what an engine needs to quantize a layer: its whole weights, and its own shard in bfloat16 and in FP8."""
    if not spec.rollout.quantization:
        return 0
    layer = max(map(sum, zip(shape.dense_per_layer, shape.experts_per_layer, strict=True)))
    return layer * (2 + 3 / spec.rollout.tensor_parallel)


def _kv_cache_per_sample(spec: TrainingSpec, shape: ModelShape) -> float:
    """Returns the bytes of an engine's keys and values on one GPU, for a sample of full length."""
    return shape.cache_per_token(spec.rollout.tensor_parallel) * _bytes_per_number(spec) * shape.max_length


def _fsdp_state(spec: TrainingSpec, shape: ModelShape, adapters: int) -> float:
    """Returns one replica's bytes. A trained parameter has a weight, a gradient and two moments, all in float32."""
    if adapters:
        return _bytes_per_number(spec) * shape.parameters + 16 * adapters
    return 16 * shape.parameters


def _fsdp_transient(spec: TrainingSpec, shape: ModelShape, adapters: int, plan: "MemoryPlan | None") -> float:
    """Returns the bytes of the weights that a pass has gathered, and of the gradient that it has not yet reduced."""
    width = _bytes_per_number(spec)
    layers = zip(shape.dense_per_layer, shape.experts_per_layer, strict=True)
    largest_layer = max(dense + experts for dense, experts in layers)
    # Unless all are kept, the next layer is prefetched while one computes.
    gathered = shape.parameters if plan and plan.keeps_gathered else shape.outside_layers + 2 * largest_layer
    unreduced: float = 0 if adapters else (width + 4) * max(shape.outside_layers, largest_layer)
    if plan and plan.keeps_gradient:
        # In addition to the shards, which come from another stream's pool of memory.
        unreduced += 4 * (adapters or shape.parameters)
    return width * gathered + unreduced


def _megatron_state(spec: TrainingSpec, shape: ModelShape, adapters: int) -> float:
    """Returns the bytes on the fullest pipeline rank.

    A rank has all weights and the float32 gradient of its part of the model, and a shard of Adam's state. Under LoRA,
    only the adapters have the last two.
    """
    parallelism = spec.training.parallelism
    width = _bytes_per_number(spec)
    ranks_per_stage = spec.cluster.trainer.ranks // parallelism.pipeline
    adam_bytes = 8 if width == 4 else 12  # With bfloat16 it has float32 weights of its own.

    def trained_bytes(on_rank: float, in_stages: float) -> float:
        return (width + 4) * on_rank + adam_bytes * in_stages / ranks_per_stage

    if adapters:
        in_stages = adapters / parallelism.pipeline
        return frozen_bytes(spec, shape) + trained_bytes(in_stages / parallelism.tensor, in_stages)
    return max(trained_bytes(*parameters) for parameters in _megatron_parameters(spec, shape))


def _megatron_parameters(spec: TrainingSpec, shape: ModelShape) -> list[tuple[float, int]]:
    """Returns, for each pipeline rank, the parameters that one GPU holds and those that its stages have in all."""
    parallelism = spec.training.parallelism
    expert_shards = parallelism.expert if parallelism.expert > 1 else parallelism.tensor
    stages = layers_by_stage(shape.num_layers, parallelism)
    parameters = []
    for rank in range(parallelism.pipeline):
        layers = [layer for stage in stages[rank :: parallelism.pipeline] for layer in stage]
        dense = sum(shape.dense_per_layer[layer] for layer in layers)
        if parallelism.pipeline == 1:
            dense += shape.outside_layers
        elif rank in (0, parallelism.pipeline - 1):
            dense += shape.embedding
        experts = sum(shape.experts_per_layer[layer] for layer in layers)
        parameters.append((dense / parallelism.tensor + experts / expert_shards, dense + experts))
    return parameters


def _activations(spec: TrainingSpec, shape: ModelShape) -> float:
    """Returns the bytes of the activations that a backward pass needs.

    Pipeline stages save nothing here: the first has as many micro-batches under way as there are stages. With virtual
    stages it has a few more.
    """
    parallelism = spec.training.parallelism
    layers_under_way: float = shape.num_layers
    if parallelism.virtual_stages > 1:
        layers_under_way *= 1 + (parallelism.pipeline - 1) / parallelism.stages
    # The numbers that one layer keeps for each token.
    per_layer = 8 * shape.hidden_size + _attention_activations(shape) + 4 * shape.mlp_size
    per_layer += 3 * shape.experts_per_token * shape.hidden_size  # Each expert's input, output and weighted output.
    if spec.training.recompute_activations:
        per_token = layers_under_way * shape.hidden_size + per_layer
    else:
        per_token = layers_under_way * per_layer
    tokens = _micro_batch_tokens(spec, shape)
    return _bytes_per_number(spec) * per_token * tokens / (parallelism.context * parallelism.tensor)


def _attention_activations(shape: ModelShape) -> int:
    """Returns the numbers of the widest layer's queries, keys, values and outputs. A recurrent layer counts as much."""
    widths = [
        (layer.heads + layer.kv_heads) * (layer.query_head_size + layer.value_head_size) for layer in shape.attention
    ]
    return max(widths, default=4 * shape.hidden_size)


def _micro_batch_tokens(spec: TrainingSpec, shape: ModelShape) -> int:
    """Returns the most tokens that a micro-batch can have."""
    training = spec.training
    inseparable = 2 if spec.algorithm.learns_from_pairs else 1  # A pair is never split.
    samples = inseparable * math.ceil(training.batch_size * spec.algorithm.samples_per_row / spec.data_parallel_size)
    budget = max(training.max_tokens_per_device * training.parallelism.context, inseparable * shape.max_length)
    tokens = min(budget, samples * shape.max_length)
    if _groups_share_prefix(spec, shape):
        group_tokens = shape.max_length + (spec.algorithm.group_size - 1) * spec.rollout.max_new_tokens
        tokens = min(tokens, training.batch_size * group_tokens)
    return tokens


def _groups_share_prefix(spec: TrainingSpec, shape: ModelShape) -> bool:
    """Whether every sample is one completion to its group's prompt, and that prompt is certain to be computed once."""
    only_completions = spec.has_engines and not (spec.workflows or spec.warm_up or spec.algorithm.expert)
    shares = spec.training.share_prompts and spec.training.backend == "fsdp" and not shape.has_vision_tower
    return only_completions and shares and shape.can_share_prompts
