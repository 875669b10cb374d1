"""The host memory that each process of a run takes, and so each pod, by arithmetic on the model's shapes.

Pages that the kernel can read again from a file, such as those of libraries and of mapped weights, are not counted.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.auxiliary_models import AuxiliaryModel
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.preflight import gpu_footprint
from nrl_trainer.preflight.gpu_footprint import ModelShape
from nrl_trainer.preflight.gpus import GIB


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
_RAY_HEAD = _probable(0.8 * GIB)
_RAY_NODE = _probable(0.3 * GIB)
_CPU_VLLM_CACHE = GIB  # The most that it gets.
_CHECKPOINT_FILE = GIB  # The writer keeps a copy of what goes into a file until it closes that.
_TOKEN_BYTES = 130  # As Python objects, and pickled in Ray's object store.


def pods(spec: TrainingSpec, shape: ModelShape, auxiliary_parameters: Mapping[str, int]) -> dict[str, HostNeed]:
    """The need of one pod of each role. Reward pods have none, since they run only the user's code."""
    cluster = spec.cluster
    needs = {"head": _RAY_HEAD + driver(spec, shape)}
    needs |= {role: _RAY_NODE for role in cluster.workers if role != "rewards"}
    if spec.has_train_workers:
        needs["trainer"] += rank(spec, shape) * cluster.trainer.ranks_per_pod
    if spec.has_engines:
        role = "rollout" if cluster.rollout else "trainer"
        engines = cluster.workers[role].gpus // spec.rollout.tensor_parallel or 1
        needs[role] += engine(spec, shape) * engines
    models = spec.auxiliary_models or ()
    for model in models:
        role = "auxiliary" if cluster.auxiliary else "trainer"
        gpus = cluster.workers[role].gpus
        engines = gpus // sum(each.tensor_parallel for each in models) or 1
        needs[role] += _auxiliary_engine(model, auxiliary_parameters.get(model.name, 0), gpu=gpus > 0) * engines
    return needs


def driver(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """The process of the loop, with the samples of every step under way at full length."""
    return _DRIVER + _probable(_TOKEN_BYTES * _tokens(spec, shape) * (1 + spec.rollout.max_staleness))


def rank(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """One training process."""
    pods = spec.cluster.trainer
    samples = _probable(_TOKEN_BYTES * _tokens(spec, shape) / spec.data_parallel_size)
    need = samples + _host_buffer(spec, shape) + _probable(_bucket(spec, shape))
    if spec.learns:
        need += _probable(min(_state(spec, shape), _CHECKPOINT_FILE))
    if spec.algorithm.has_reference:
        reference = 4 * _trained(spec, shape) / pods.ranks
        # With a GPU it stays there if there is room. On a CPU the policy's weights wait beside it during its pass.
        need += _probable(reference if pods.gpus else 2 * reference)
    return need + (_GPU_RANK if pods.gpus else _CPU_RANK + _training_on_a_cpu(spec, shape))


def engine(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """One engine, with the processes of its tensor parallelism. Asleep, it keeps no copy of its weights."""
    rollout = spec.rollout
    adapter = _received_adapter(spec, shape)
    if (spec.cluster.rollout or spec.cluster.trainer).gpus:
        offloaded = (rollout.engine_args or {}).get("cpu_offload_gb")
        weights = _probable(offloaded * GIB * rollout.tensor_parallel if isinstance(offloaded, int | float) else 0)
        return _GPU_ENGINE[rollout.engine] * _processes(rollout.tensor_parallel) + weights + adapter
    sample = 2 * len(shape.dense) * shape.key_heads * shape.head * _cpu_width(spec.model.dtype) * shape.length
    cache = sample * spec.algorithm.group_size
    if rollout.engine == "vllm":
        cache = max(sample, min(cache * spec.training.batch_size, _CPU_VLLM_CACHE))
    baseline = _CPU_ENGINE[rollout.engine] * _processes(rollout.tensor_parallel)
    parameters = shape.parameters + gpu_footprint.engine_adapter_parameters(spec, shape)
    return baseline + _cpu_weights(spec.model.dtype, parameters) + adapter + _probable(cache)


def _received_adapter(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """Each of vLLM's workers keeps the whole adapter, and during a sync the next one too."""
    if spec.rollout.engine != "vllm" or not gpu_footprint.sends_adapter(spec, shape):
        return HostNeed()
    gpu = (spec.cluster.rollout or spec.cluster.trainer).gpus
    width = 2 if gpu else _cpu_width(spec.model.dtype)
    return _probable(2 * width * gpu_footprint.adapter_parameters(spec, shape) * spec.rollout.tensor_parallel)


def _auxiliary_engine(model: AuxiliaryModel, parameters: int, *, gpu: bool) -> HostNeed:
    processes = _processes(model.tensor_parallel)
    if gpu:
        return _GPU_ENGINE[model.engine] * processes
    cache = _CPU_VLLM_CACHE if model.engine == "vllm" else 0
    return _CPU_ENGINE[model.engine] * processes + _cpu_weights(model.dtype, parameters) + _probable(cache)


def _host_buffer(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """The one copy of a rank's state, which offloading and the background checkpoints share."""
    pods = spec.cluster.trainer
    training = spec.training
    checkpoints = spec.checkpoints
    state = _state(spec, shape)
    colocated = bool(pods.gpus) and spec.has_engines and not spec.cluster.rollout
    width = 4 if spec.model.dtype == "float32" else 2
    frozen = _probable(width * shape.parameters / pods.ranks if colocated and spec.model.lora else 0)
    saves_in_background = checkpoints.background and spec.learns
    # The last step's save needs no copy, so a short run may never make one.
    if saves_in_background and (training.epochs or training.steps > checkpoints.every_steps):
        return _certain(state) + frozen
    if saves_in_background or colocated or training.offload:
        return _probable(state) + frozen
    return HostNeed()


def _state(spec: TrainingSpec, shape: ModelShape) -> float:
    """A rank's share of the trained weights and of Adam's two moments, all in float32."""
    critic = (shape.critic or shape).parameters if spec.algorithm.has_critic and spec.learns else 0
    return (12 if spec.learns else 4) * (_trained(spec, shape) + critic) / spec.cluster.trainer.ranks


def _training_on_a_cpu(spec: TrainingSpec, shape: ModelShape) -> HostNeed:
    """What a GPU would otherwise hold."""
    from nrl_trainer.preflight import memory_plan  # It imports torch, which may be what the preflight finds broken.

    if not spec.learns:
        return _probable(4 * shape.parameters / spec.cluster.trainer.ranks)
    resident = spec.model_copy(update={"training": spec.training.model_copy(update={"offload": False})})
    dtype = "float32" if _cpu_width(spec.model.dtype) == 4 else "bfloat16"
    widest = resident.model_copy(update={"model": spec.model.model_copy(update={"dtype": dtype})})
    likely = (
        gpu_footprint.trainer_need(widest, shape, memory_plan.minimal(spec).trainer).likely - gpu_footprint.OVERHEAD
    )
    return HostNeed(gpu_footprint.trainer_need(resident, shape).least, likely)


def _trained(spec: TrainingSpec, shape: ModelShape) -> int:
    """The policy's parameters that are trained."""
    return gpu_footprint.adapter_parameters(spec, shape) if spec.model.lora else shape.parameters


def _bucket(spec: TrainingSpec, shape: ModelShape) -> float:
    """The weights that a sync or the export holds at a time. With LoRA, the export is in float32."""
    width = 4 if spec.model.lora else _cpu_width(spec.model.dtype)
    return min(width * shape.parameters, max(in_bytes(spec.rollout.weight_sync.bucket_size), width * shape.embedding))


def _tokens(spec: TrainingSpec, shape: ModelShape) -> int:
    """Of one step, if every sample has the full length."""
    return spec.training.batch_size * spec.algorithm.samples_per_row * shape.length


def _processes(tensor_parallel: int) -> int:
    """Under tensor parallelism, vLLM's scheduler has a process apart from its workers."""
    return tensor_parallel + 1 if tensor_parallel > 1 else 1


def _cpu_width(dtype: str) -> int:
    """The bytes of a number. `auto` is float32 on a processor without bfloat16, and the pod's is not known yet."""
    return 2 if dtype == "bfloat16" else 4


def _cpu_weights(dtype: str, parameters: int) -> HostNeed:
    """An engine that is never updated may leave them in the mapped files."""
    return _probable(_cpu_width(dtype) * parameters)
