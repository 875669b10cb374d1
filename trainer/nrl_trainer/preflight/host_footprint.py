"""Estimates the host memory of each process of a run, and so of each pod, by arithmetic on the model's shape.

Pages that the kernel can read again from a file, such as those of libraries and of mapped weights, are not counted.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.auxiliary_models import AuxiliaryModel
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.engines import route_support
from nrl_trainer.preflight import gpu_footprint
from nrl_trainer.preflight.gpus import GIB
from nrl_trainer.preflight.model_shape import ModelShape


@dataclass(frozen=True)
class HostNeed:
    """Bytes of host memory: those that are certainly in use at the same time, and the probable peak."""

    least: float = 0
    likely: float = 0

    def __add__(self, other: "HostNeed") -> "HostNeed":
        return HostNeed(self.least + other.least, self.likely + other.likely)

    def __mul__(self, count: float) -> "HostNeed":
        return HostNeed(self.least * count, self.likely * count)


def _certain(size: float) -> HostNeed:
    return HostNeed(size, size)


def _probable(size: float) -> HostNeed:
    return HostNeed(0, size)


# What a process takes before it has any model. With a GPU, that includes CUDA's context, its libraries and NCCL,
# and has not been measured.
_TORCH = 0.25 * GIB
_CPU_RANK = HostNeed(_TORCH, 0.5 * GIB)
_GPU_RANK = HostNeed(_TORCH, 3 * GIB)
_CPU_ENGINE = {"vllm": HostNeed(_TORCH, 1 * GIB), "transformers": HostNeed(_TORCH, 0.5 * GIB)}
_GPU_ENGINE = {"vllm": HostNeed(_TORCH, 4 * GIB), "transformers": HostNeed(_TORCH, 2 * GIB)}
_DRIVER = HostNeed(_TORCH, 0.6 * GIB)
_EPISODE_WORKER = _probable(0.5 * GIB)  # With a tokenizer, but without what the user's workflow takes.
_RAY_HEAD = _probable(0.8 * GIB)
_RAY_NODE = _probable(0.3 * GIB)
_CPU_VLLM_CACHE = GIB  # The most that vLLM's KV cache gets on a CPU.
_CHECKPOINT_FILE = GIB  # The writer keeps a copy of what goes into a file until it closes that.
# A token's arrays and text take 15, and the last step's are still there. The object store or a reward takes the rest.
_TOKEN_BYTES = 45
_LOGPROB_BYTES = 12  # Of a further forward pass: likewise in two steps, and in the object store.
_TOKEN_ADVANTAGE_BYTES = 60  # Rewards, values, returns and advantages, where they differ from token to token.
_ROUTE_BYTES = 4  # An expert's index takes up to two, and is in the object store too.


def pod_needs(spec: TrainingSpec, shape: ModelShape, auxiliary_parameters: Mapping[str, int]) -> dict[str, HostNeed]:
    """Returns the need of one pod of each role. Reward pods have none, since they run only the user's code."""
    cluster = spec.cluster
    needs = {"head": _RAY_HEAD + driver_need(spec, shape)}
    needs |= {role: _RAY_NODE for role in spec.workers if role != "rewards"}
    if episode_pods := spec.workers.get("episodes"):
        needs["episodes"] += _EPISODE_WORKER * max(1, int(episode_pods.cores))
    if spec.has_train_workers:
        needs["trainer"] += rank_need(spec, shape) * cluster.trainer.ranks_per_pod
    if spec.has_engines:
        role = "rollout" if cluster.rollout else "trainer"
        engines = cluster.workers[role].gpus // spec.rollout.tensor_parallel or 1
        needs[role] += engine_need(spec, shape) * engines
    models = spec.auxiliary_models or ()
    gpus_per_slot = sum(model.tensor_parallel for model in models)  # A slot has an engine of every model.
    for model in models:
        role = "auxiliary" if cluster.auxiliary else "trainer"
        gpus = cluster.workers[role].gpus
        engines = gpus // gpus_per_slot or 1
        needs[role] += _auxiliary_engine(model, auxiliary_parameters.get(model.name, 0), gpu=gpus > 0) * engines
    return needs


def driver_need(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """Returns the driver's need, with the samples of every step under way at full length."""
    return _DRIVER + _probable(_step_bytes(spec, shape) * (1 + spec.rollout.max_staleness))


def rank_need(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """Returns the need of one training worker."""
    pods = spec.cluster.trainer
    samples = _probable(_step_bytes(spec, shape) / spec.data_parallel_size)
    need = samples + _host_buffer(spec, shape) + _probable(_bucket_bytes(spec, shape))
    if spec.learns:
        need += _probable(min(_state_bytes(spec, shape), _CHECKPOINT_FILE))
    if spec.may_sync_deltas:
        need += _probable(2 * shape.parameters / pods.ranks)  # Its shards as they were last sent.
    if spec.algorithm.has_reference:
        reference = 4 * _trained_parameters(spec, shape) / pods.ranks
        # With a GPU it stays there if there is room. On a CPU the policy's weights are kept aside during its pass.
        need += _probable(reference if pods.gpus else 2 * reference)
    if pods.gpus:
        return need + _GPU_RANK
    return need + (_CPU_RANK + _training_on_a_cpu(spec, shape))


def engine_need(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """Returns the need of one engine with all its processes. Asleep, it keeps no copy of its weights."""
    rollout = spec.rollout
    adapter = _received_adapter(spec, shape)
    if (spec.cluster.rollout or spec.cluster.trainer).gpus:
        offloaded_gib = (rollout.engine_args or {}).get("cpu_offload_gb")
        weights = HostNeed()
        if isinstance(offloaded_gib, int | float):
            weights = _probable(offloaded_gib * GIB * rollout.tensor_parallel)
        return _GPU_ENGINE[rollout.engine] * _num_processes(rollout.tensor_parallel) + weights + adapter
    cache_per_token = shape.cache_per_token() * _cpu_bytes_per_number(spec.model.dtype)
    cache_per_sample = cache_per_token * shape.max_length
    cache = cache_per_sample * spec.algorithm.group_size
    if rollout.engine == "vllm":
        cache = max(cache_per_sample, min(cache * spec.training.batch_size, _CPU_VLLM_CACHE))
    baseline = _CPU_ENGINE[rollout.engine] * _num_processes(rollout.tensor_parallel)
    parameters = shape.parameters + gpu_footprint.engine_adapter_parameters(spec, shape)
    return baseline + _cpu_weights(spec.model.dtype, parameters) + adapter + _probable(cache)


def _received_adapter(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """Returns the need for LoRA: each of vLLM's workers keeps the full adapter, and during a sync the next one too."""
    if spec.rollout.engine != "vllm" or not gpu_footprint.sends_adapter(spec, shape):
        return HostNeed()
    gpu = (spec.cluster.rollout or spec.cluster.trainer).gpus
    width = 2 if gpu else _cpu_bytes_per_number(spec.model.dtype)
    return _probable(2 * width * gpu_footprint.adapter_parameters(spec, shape) * spec.rollout.tensor_parallel)


def _auxiliary_engine(model: AuxiliaryModel, parameters: int, *, gpu: bool) -> HostNeed:
    processes = _num_processes(model.tensor_parallel)
    if gpu:
        return _GPU_ENGINE[model.engine] * processes
    cache = _CPU_VLLM_CACHE if model.engine == "vllm" else 0
    return _CPU_ENGINE[model.engine] * processes + _cpu_weights(model.dtype, parameters) + _probable(cache)


def _host_buffer(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """Returns the need for the one copy of a rank's state, which offloading and background checkpoints share."""
    pods = spec.cluster.trainer
    training = spec.training
    checkpoints = spec.checkpoints
    state = _state_bytes(spec, shape)
    colocated = bool(pods.gpus) and spec.has_engines and not spec.cluster.rollout
    frozen_weights = _probable(gpu_footprint.frozen_bytes(spec, shape) if colocated else 0)
    saves_in_background = checkpoints.background and spec.learns
    # The last step's save needs no copy, so a short run may never make one.
    if saves_in_background and (training.epochs or training.steps > checkpoints.every_steps):
        return _certain(state) + frozen_weights
    if saves_in_background or colocated or training.offload:
        return _probable(state) + frozen_weights
    return HostNeed()


def _state_bytes(spec: TrainingSpec, shape: ModelShape) -> float:
    """Returns the bytes of a rank's shard of the trained weights and of Adam's two moments, all in float32."""
    critic = (shape.critic or shape).parameters if spec.algorithm.has_critic and spec.learns else 0
    bytes_per_parameter = 12 if spec.learns else 4
    return bytes_per_parameter * (_trained_parameters(spec, shape) + critic) / spec.cluster.trainer.ranks


def _training_on_a_cpu(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """Returns the need for what a GPU would otherwise hold."""
    from nrl_trainer.preflight import memory_plan  # It imports torch, which may be what the preflight finds broken.

    if not spec.learns:
        return _probable(4 * shape.parameters / spec.cluster.trainer.ranks)
    without_offload = spec.model_copy(update={"training": spec.training.model_copy(update={"offload": False})})
    dtype = "float32" if _cpu_bytes_per_number(spec.model.dtype) == 4 else "bfloat16"
    widest = without_offload.model_copy(update={"model": spec.model.model_copy(update={"dtype": dtype})})
    plan = memory_plan.minimal(spec).trainer
    likely = gpu_footprint.trainer_need(widest, shape, plan).likely - gpu_footprint.OVERHEAD
    return HostNeed(gpu_footprint.trainer_need(without_offload, shape).least, likely)


def _trained_parameters(spec: TrainingSpec, shape: ModelShape) -> int:
    return gpu_footprint.adapter_parameters(spec, shape) if spec.model.lora else shape.parameters


def _bucket_bytes(spec: TrainingSpec, shape: ModelShape) -> float:
    """Returns the bytes of weights that a sync or the export holds at a time. With LoRA, the export is in float32."""
    width = 4 if spec.model.lora else _cpu_bytes_per_number(spec.model.dtype)
    return min(width * shape.parameters, max(in_bytes(spec.rollout.weight_sync.bucket_size), width * shape.embedding))


def _step_bytes(spec: TrainingSpec, shape: ModelShape) -> int:
    """Returns the bytes of one step's samples if each has the full length."""
    algorithm = spec.algorithm
    bytes_per_token = _TOKEN_BYTES
    if algorithm.has_reference:
        bytes_per_token += _LOGPROB_BYTES
    if algorithm.updates.passes * algorithm.updates.mini_batches > 1:
        bytes_per_token += _LOGPROB_BYTES
    is_same_for_all_tokens = algorithm.compares_within_groups or algorithm.advantage == "none"
    has_kl_reward = algorithm.kl.coefficient and algorithm.kl.in_reward
    if algorithm.is_online and (has_kl_reward or not is_same_for_all_tokens):
        bytes_per_token += _TOKEN_ADVANTAGE_BYTES
    if not route_support.why_not_replayed(spec, shape.model_type):
        bytes_per_token += _ROUTE_BYTES * shape.num_layers * shape.experts_per_token
    return bytes_per_token * spec.training.batch_size * algorithm.samples_per_row * shape.max_length


def _num_processes(tensor_parallel: int) -> int:
    """Counts an engine's processes. Under tensor parallelism, vLLM's scheduler has one besides its workers."""
    return tensor_parallel + 1 if tensor_parallel > 1 else 1


def _cpu_bytes_per_number(dtype: str) -> int:
    """Takes `auto` for float32, as it is on a processor without bfloat16, since the pod's is not known yet."""
    return 2 if dtype == "bfloat16" else 4


def _cpu_weights(dtype: str, parameters: int) -> HostNeed:
    """Returns only a probable need, since an engine that is never updated may leave them in the mapped files."""
    return _probable(_cpu_bytes_per_number(dtype) * parameters)
