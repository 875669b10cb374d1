"""The bytes that a run keeps on each GPU, by arithmetic on the model's shapes. None of it has been measured."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from nrl_api.formats import in_bytes
from nrl_api.spec import TrainingSpec
from nrl_trainer import lora
from nrl_trainer.backends.megatron.families import head_size

_OVERHEAD = 2 * 2**30  # CUDA's context, NCCL's buffers and a slice of logits.


@dataclass(frozen=True)
class Shape:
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
    critic: "Shape | None" = None  # If it is another model.

    @classmethod
    def of(cls, model: Any, length: int) -> "Shape":
        config, dense, experts, outer = model.config.get_text_config(), Counter[int](), Counter[int](), 0
        of_language = set(model.get_decoder().parameters())
        for name, parameter in model.named_parameters():
            if parameter in of_language and (layer := re.search(r"\.(\d+)\.", name)):
                (experts if ".experts." in name else dense)[int(layer[1])] += parameter.numel()
            else:
                outer += parameter.numel()
        units = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        if experts:
            units = getattr(config, "num_experts_per_tok", 1) * getattr(config, "moe_intermediate_size", units)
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
            linears={name: sum(layer.weight.shape) for name, layer in lora.adaptable(model).items()},
        )

    @property
    def parameters(self) -> int:
        return self.outer + sum(self.dense) + sum(self.experts)


@dataclass(frozen=True)
class Need:
    least: float  # Tensors that are certainly there at the same time.
    likely: float
    share: float = 1  # Of the GPU, that it may use.


def trainer(spec: TrainingSpec, shape: Shape) -> Need:
    """Offloaded, a policy and a critic take turns, as do Adam's moments and the activations."""
    offload, models = spec.training.offload, [(shape, _adapters(spec, shape))]
    models += [(shape.critic or shape, 0)] if spec.algorithm.has_critic else []
    states, extras = [], []
    for each, adapters in models:
        state, passing = (_lora if adapters else _megatron if spec.training.backend == "megatron" else _fsdp)(
            spec, each
        )
        moments = 8 * (adapters or each.parameters) / spec.cluster.trainer.ranks if offload else 0
        states.append(state)
        extras.append(max(0, passing + _activations(spec, each) - moments))
    least = max(states) if offload else sum(states)
    return Need(least, least + max(extras) + _OVERHEAD)


def engine(spec: TrainingSpec, shape: Shape) -> Need:
    """vLLM needs a cache for one sample of full length, and transformers for a group of them."""
    from nrl_trainer.engines.vllm_engine import GPU_SHARE_ALONE, GPU_SHARE_IN_TURNS

    rollout, arguments = spec.rollout, spec.rollout.engine_args or {}
    weights = _width(spec) * shape.parameters / rollout.tensor_parallel
    heads = math.ceil(shape.key_heads / rollout.tensor_parallel)
    cache = 2 * len(shape.dense) * heads * shape.head * _width(spec) * shape.length
    if rollout.engine != "vllm":
        return Need(weights, weights + cache * spec.algorithm.group_size + _OVERHEAD)
    share = arguments.get("gpu_memory_utilization", GPU_SHARE_ALONE if spec.cluster.rollout else GPU_SHARE_IN_TURNS)
    # With a cache of a stated size, vLLM does not keep to its share.
    share = share if isinstance(share, int | float) and share > 0 and "kv_cache_memory_bytes" not in arguments else 1
    offloads = any("offload" in name for name in arguments)
    return Need(0 if offloads else weights, weights + cache + _OVERHEAD, share)


def sync(spec: TrainingSpec, shape: Shape) -> Need:
    """On a shared GPU, the trainer's weights are there together with the engine's. Adapters are gathered whole."""
    adapters = _adapters(spec, shape)
    own = _width(spec) * shape.parameters + 4 * adapters if adapters else 4 * shape.parameters
    weights = own / spec.cluster.trainer.ranks + engine(spec, shape).least
    bucket = max(in_bytes(spec.rollout.weight_sync.bucket_size), _width(spec) * shape.embedding)
    return Need(weights, weights + 4 * adapters + bucket + 2 * _OVERHEAD)


def _width(spec: TrainingSpec) -> int:
    return 4 if spec.model.dtype == "float32" else 2


def _fsdp(spec: TrainingSpec, shape: Shape) -> tuple[float, float]:
    """Shards of the weights, the gradient and Adam's two moments, all float32; and what a pass gathers."""
    ranks, layer = spec.cluster.trainer.ranks, max(map(sum, zip(shape.dense, shape.experts, strict=True)))
    # A lone rank never lets go of what it has gathered. Otherwise the next layer comes while one computes.
    gathered = shape.parameters if ranks == 1 else shape.outer + 2 * layer
    unreduced = (_width(spec) + 4) * max(shape.outer, layer)
    return 16 * shape.parameters / ranks, _width(spec) * gathered + unreduced


def _adapters(spec: TrainingSpec, shape: Shape) -> int:
    wanted = spec.model.lora
    return wanted.rank * sum(shape.linears[name] for name in lora.chosen(wanted, shape.linears)) if wanted else 0


def _lora(spec: TrainingSpec, shape: Shape) -> tuple[float, float]:
    """As `_fsdp`. Frozen weights are in the precision of the computation, and have nothing beside them."""
    layer = max(map(sum, zip(shape.dense, shape.experts, strict=True)))
    state = _width(spec) * shape.parameters + 16 * _adapters(spec, shape)
    return state / spec.cluster.trainer.ranks, _width(spec) * (shape.outer + 2 * layer)


def _megatron(spec: TrainingSpec, shape: Shape) -> tuple[float, float]:
    """Of the fullest stage. A rank has its part's weights and float32 gradient whole, and a shard of Adam's state."""
    layout, stages = spec.training.parallelism, []
    depth, ranks = len(shape.dense) // layout.pipeline, spec.cluster.trainer.ranks // layout.pipeline
    adam = 8 if _width(spec) == 4 else 12  # With bfloat16 it has float32 weights of its own.
    for stage in range(layout.pipeline):
        own, at_an_end = slice(stage * depth, (stage + 1) * depth), stage in (0, layout.pipeline - 1)
        dense = sum(shape.dense[own]) + (shape.outer if layout.pipeline == 1 else shape.embedding * at_an_end)
        experts = sum(shape.experts[own])
        held = dense / layout.tensor + experts / (layout.expert if layout.expert > 1 else layout.tensor)
        stages.append((_width(spec) + 4) * held + adam * (dense + experts) / ranks)
    return max(stages), 0


def _activations(spec: TrainingSpec, shape: Shape) -> float:
    """Stages save nothing here: the first has as many passes under way as there are stages."""
    training, layout = spec.training, spec.training.parallelism
    together = 2 if spec.algorithm.name == "dpo" else 1  # A pair is never split.
    samples = together * math.ceil(training.batch_size * spec.algorithm.samples_a_row / spec.data_ranks)
    pack = min(max(training.max_tokens_per_device * layout.context, together * shape.length), samples * shape.length)
    layer = 8 * shape.hidden + 2 * shape.queries + 2 * shape.key_heads * shape.head + 4 * shape.units
    kept = len(shape.dense) * shape.hidden + layer if training.recompute_activations else len(shape.dense) * layer
    return _width(spec) * kept * pack / (layout.context * layout.tensor)
