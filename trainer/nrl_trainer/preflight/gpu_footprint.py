"""The bytes that a run keeps on each GPU, by arithmetic on the model's shapes."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.engines import lora_support
from nrl_trainer.models import lora, vision
from nrl_trainer.models.dimensions import head_size

if TYPE_CHECKING:
    from nrl_trainer.backends.protocol import MemoryPlan

OVERHEAD = 2 * 2**30  # CUDA's context, NCCL's buffers and a slice of logits.
_VLLM_SCRATCH = 6 * 2**30  # Its activations, the logits of a full batch, and its CUDA graphs.


@dataclass(frozen=True)
class ModelShape:
    """Counts of parameters, and the widths that activations have."""

    dense: list[int]  # Of each layer.
    experts: list[int]
    outer: int  # Outside the layers, as a vision tower is. A tied head counts once.
    embedding: int
    hidden: int
    queries: int
    key_heads: int
    head: int
    units: int  # Of the MLP, or of all experts that a token goes to.
    length: int  # Of the longest sample.
    linears: dict[str, int]  # The inputs and the outputs together, of each layer that LoRA can adapt.
    model_type: str
    experts_per_token: int = 0
    has_vision_tower: bool = False
    critic: "ModelShape | None" = None  # If it is another model.

    @classmethod
    def of(cls, model: Any, length: int) -> "ModelShape":
        config = model.config.get_text_config()
        dense = Counter[int]()
        experts = Counter[int]()
        outer = 0
        of_language = set(model.get_decoder().parameters())
        for name, parameter in model.named_parameters():
            if parameter in of_language and (layer := re.search(r"\.(\d+)\.", name)):
                (experts if ".experts." in name else dense)[int(layer[1])] += parameter.numel()
            else:
                outer += parameter.numel()
        units = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        experts_per_token = getattr(config, "num_experts_per_tok", 1) if experts else 0
        if experts:
            units = experts_per_token * getattr(config, "moe_intermediate_size", units)
        return cls(
            dense=[dense[layer] for layer in sorted(dense)],
            experts=[experts[layer] for layer in sorted(dense)],
            outer=outer,
            embedding=model.get_input_embeddings().weight.numel(),
            hidden=config.hidden_size,
            queries=config.num_attention_heads * head_size(config),
            key_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
            head=head_size(config),
            units=units,
            length=length,
            linears={name: sum(layer.weight.shape) for name, layer in lora.adaptable_layers(model).items()},
            model_type=model.config.model_type,
            experts_per_token=experts_per_token,
            has_vision_tower=model.config.model_type in vision.FAMILIES,
        )

    @property
    def parameters(self) -> int:
        return self.outer + sum(self.dense) + sum(self.experts)


@dataclass(frozen=True)
class GpuNeed:
    least: float  # Tensors that are certainly there at the same time.
    likely: float
    share: float = 1  # Of the GPU, that it may use.


def trainer_need(spec: TrainingSpec, shape: ModelShape, plan: "MemoryPlan | None" = None) -> GpuNeed:
    """Without a `plan`, that of the least memory.

    Offloaded, a policy and a critic take turns, as do Adam's moments and the activations.
    """
    offload = spec.training.offload
    models = [(shape, adapter_parameters(spec, shape))]
    models += [(shape.critic or shape, 0)] if spec.algorithm.has_critic else []
    shards = spec.cluster.trainer.ranks // (plan.replicas if plan else 1)
    states = []
    extras = []
    for each, adapters in models:
        if spec.training.backend == "megatron":
            state = _megatron(spec, each)
            passing = 0.0
        else:
            state = _fsdp_state(spec, each, adapters) / shards
            passing = _fsdp_pass(spec, each, adapters, shards, plan)
        moments = 8 * (adapters or each.parameters) / shards if offload else 0
        states.append(state)
        extras.append(max(0, passing + _activations(spec, each) - moments))
    least = max(states) if offload else sum(states)
    if plan and plan.reference_on_device:
        reference = 4 * (models[0][1] or shape.parameters) / shards
        least += reference
        extras.append(reference)  # The policy's weights wait beside it during its pass.
    return GpuNeed(least, least + max(extras) + OVERHEAD)


def engine_need(spec: TrainingSpec, shape: ModelShape) -> GpuNeed:
    """vLLM needs a cache for one sample of full length, and transformers for a group of them."""
    from nrl_trainer.engines.vllm.engine import GPU_SHARE_ALONE, GPU_SHARE_COLOCATED

    rollout = spec.rollout
    arguments = spec.rollout.engine_args or {}
    weights = _engine_weights(spec, shape)
    cache = _cache(spec, shape)
    if rollout.engine != "vllm":
        return GpuNeed(weights, weights + cache * spec.algorithm.group_size + OVERHEAD)
    share = arguments.get("gpu_memory_utilization", GPU_SHARE_ALONE if spec.cluster.rollout else GPU_SHARE_COLOCATED)
    # With a cache of a stated size, vLLM does not keep to its share.
    share = share if isinstance(share, int | float) and share > 0 and "kv_cache_memory_bytes" not in arguments else 1
    offloads = any("offload" in name for name in arguments)
    return GpuNeed(0 if offloads else weights, weights + cache + OVERHEAD, share)


def resident_engine(spec: TrainingSpec, shape: ModelShape, gpu_bytes: int) -> float:
    """What a colocated engine must be left with for it to stay on the GPU while the trainer learns.

    That includes a cache for all of its samples of a step at full length, or else half the cache that it would have if
    the trainer were offloaded. With less, it would lose more time than offloading takes.
    """
    from nrl_trainer.engines.vllm.engine import GPU_SHARE_COLOCATED

    if spec.rollout.engine != "vllm":
        return engine_need(spec, shape).likely
    arguments = spec.rollout.engine_args or {}
    fixed = _engine_weights(spec, shape) + _VLLM_SCRATCH
    if isinstance(cache_bytes := arguments.get("kv_cache_memory_bytes"), int | float):
        return fixed + cache_bytes + OVERHEAD
    if isinstance(share := arguments.get("gpu_memory_utilization"), int | float):
        return share * gpu_bytes + OVERHEAD
    engines = spec.cluster.trainer.ranks // spec.rollout.tensor_parallel
    samples = math.ceil(spec.training.batch_size / engines) * spec.algorithm.group_size
    cache = min(samples * _cache(spec, shape), (GPU_SHARE_COLOCATED * gpu_bytes - fixed) / 2)
    return fixed + max(cache, _cache(spec, shape)) + OVERHEAD


def sync_need(spec: TrainingSpec, shape: ModelShape) -> GpuNeed:
    """On a shared GPU, the trainer's weights are there together with the engine's."""
    adapters = adapter_parameters(spec, shape)
    own = _width(spec) * shape.parameters + 4 * adapters if adapters else 4 * shape.parameters
    weights = own / spec.cluster.trainer.ranks + engine_need(spec, shape).least
    bucket_size = in_bytes(spec.rollout.weight_sync.bucket_size)
    largest = _width(spec) * shape.embedding
    if sends_adapter(spec, shape):
        # An engine that wakes reads its base weights again, each into a copy first.
        passing = max(min(bucket_size, _width(spec) * adapters), largest)
    else:
        passing = max(bucket_size, largest) + 4 * adapters  # To be merged, adapters are gathered whole.
    return GpuNeed(weights, weights + passing + 2 * OVERHEAD)


def sends_adapter(spec: TrainingSpec, shape: ModelShape) -> bool:
    """Whether the engines hold an adapter beside the base weights."""
    return lora_support.takes_adapter(spec, shape.model_type, spec.model.dtype)


def engine_adapter_parameters(spec: TrainingSpec, shape: ModelShape) -> int:
    """The room that an engine has for an adapter. vLLM pads its rank."""
    wanted = spec.model.lora
    if not (wanted and sends_adapter(spec, shape)):
        return 0
    rank = lora_support.vllm_rank(wanted.rank) if spec.rollout.engine == "vllm" else wanted.rank
    return adapter_parameters(spec, shape) // wanted.rank * rank


def _width(spec: TrainingSpec) -> int:
    return 4 if spec.model.dtype == "float32" else 2


def _engine_weights(spec: TrainingSpec, shape: ModelShape) -> float:
    parameters = shape.parameters + engine_adapter_parameters(spec, shape)
    return _width(spec) * parameters / spec.rollout.tensor_parallel


def _cache(spec: TrainingSpec, shape: ModelShape) -> float:
    """An engine's keys and values for one sample of full length."""
    heads = math.ceil(shape.key_heads / spec.rollout.tensor_parallel)
    return 2 * len(shape.dense) * heads * shape.head * _width(spec) * shape.length


def _fsdp_state(spec: TrainingSpec, shape: ModelShape, adapters: int) -> float:
    """Of one replica: what is trained, its gradient and Adam's two moments, all float32; and what is frozen."""
    return _width(spec) * shape.parameters + 16 * adapters if adapters else 16 * shape.parameters


def _fsdp_pass(spec: TrainingSpec, shape: ModelShape, adapters: int, shards: int, plan: "MemoryPlan | None") -> float:
    """The weights that a pass has gathered, and the gradient that it has not yet reduced."""
    layer = max(map(sum, zip(shape.dense, shape.experts, strict=True)))
    # Unless all are kept, the next layer comes while one computes.
    gathered = shape.parameters if plan and plan.keeps_gathered else shape.outer + 2 * layer
    unreduced: float = 0 if adapters else (_width(spec) + 4) * max(shape.outer, layer)
    if plan and plan.keeps_gradient:
        # Beside the shards, which come from another stream's pool of memory.
        unreduced += 4 * (adapters or shape.parameters)
    return _width(spec) * gathered + unreduced


def adapter_parameters(spec: TrainingSpec, shape: ModelShape) -> int:
    """The parameters that LoRA trains, or 0 without it."""
    wanted = spec.model.lora
    return wanted.rank * sum(shape.linears[name] for name in lora.target_names(wanted, shape.linears)) if wanted else 0


def _megatron(spec: TrainingSpec, shape: ModelShape) -> float:
    """Of the fullest stage. A rank has its part's weights and float32 gradient whole, and a shard of Adam's state."""
    layout = spec.training.parallelism
    stages = []
    depth = len(shape.dense) // layout.pipeline
    ranks = spec.cluster.trainer.ranks // layout.pipeline
    adam = 8 if _width(spec) == 4 else 12  # With bfloat16 it has float32 weights of its own.
    for stage in range(layout.pipeline):
        own = slice(stage * depth, (stage + 1) * depth)
        at_an_end = stage in (0, layout.pipeline - 1)
        dense = sum(shape.dense[own]) + (shape.outer if layout.pipeline == 1 else shape.embedding * at_an_end)
        experts = sum(shape.experts[own])
        held = dense / layout.tensor + experts / (layout.expert if layout.expert > 1 else layout.tensor)
        stages.append((_width(spec) + 4) * held + adam * (dense + experts) / ranks)
    return max(stages)


def _activations(spec: TrainingSpec, shape: ModelShape) -> float:
    """Stages save nothing here: the first has as many passes under way as there are stages."""
    training = spec.training
    layout = spec.training.parallelism
    together = 2 if spec.algorithm.name == "dpo" else 1  # A pair is never split.
    samples = together * math.ceil(training.batch_size * spec.algorithm.samples_per_row / spec.data_parallel_size)
    pack = min(max(training.max_tokens_per_device * layout.context, together * shape.length), samples * shape.length)
    if _groups_share_prompts(spec, shape):
        group = shape.length + (spec.algorithm.group_size - 1) * spec.rollout.max_new_tokens
        pack = min(pack, training.batch_size * group)
    layer = 8 * shape.hidden + 2 * shape.queries + 2 * shape.key_heads * shape.head + 4 * shape.units
    layer += 3 * shape.experts_per_token * shape.hidden  # Each expert's input, its output, and that output weighted.
    kept = len(shape.dense) * shape.hidden + layer if training.recompute_activations else len(shape.dense) * layer
    return _width(spec) * kept * pack / (layout.context * layout.tensor)


def _groups_share_prompts(spec: TrainingSpec, shape: ModelShape) -> bool:
    """Whether every sample is one completion to its group's prompt, and that prompt is certain to be computed once."""
    only_completions = spec.has_engines and not (spec.workflow or spec.warm_up or spec.algorithm.expert)
    shares = spec.training.share_prompts and spec.training.backend == "fsdp" and not shape.has_vision_tower
    return only_completions and shares
