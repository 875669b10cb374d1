"""The actor that holds one rank of the training backend. It imports only the backend that the run uses."""

import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nrl_api.storage.checkpoints import CheckpointDamaged, StoredCheckpoint
from nrl_trainer import debugging
from nrl_trainer.node_checks import worker_checks
from nrl_trainer.node_checks.protocol import NodeCheck

with worker_checks.importing():
    import ray
    import torch
    import torch.distributed as dist
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    from nrl_trainer import devices
    from nrl_trainer.actors.heartbeat import Address, HeartbeatClient
    from nrl_trainer.actors.tracing import Trace
    from nrl_trainer.actors.worker import Worker
    from nrl_trainer.algorithms.objectives import Objective
    from nrl_trainer.algorithms.training_batch import ModelRole
    from nrl_trainer.backends.adapters import SupportsLora
    from nrl_trainer.backends.model_state import MicroBatches, ModelState
    from nrl_trainer.backends.protocol import (
        Backend,
        BackendConfig,
        CheckpointContents,
        CommitFn,
        PackingChoice,
        PassAborted,
        RankMetrics,
        SaveResult,
    )
    from nrl_trainer.weights.broadcast import Rendezvous
    from nrl_trainer.weights.buckets import Bucket
    from nrl_trainer.weights.sender import WeightSender
    from nrl_trainer.weights.shared_memory import CpuHandle, GpuHandle
    from nrl_trainer.weights.untrained import with_untrained_weights

Result = TypeVar("Result")


@dataclass(frozen=True)
class StartedRank:
    """What the driver must know of a rank in order to divide a batch."""

    dp_rank: int
    packing_choice: PackingChoice


@debugging.with_post_mortem
class TrainWorker(Worker):
    """One rank. The driver calls `join` and `start`, and from then on makes most calls on all ranks together."""

    model_state: ModelState

    def __init__(self) -> None:
        self._stores: list[TCPStore] = []  # A store closes once nothing refers to it.

    # Starting

    def launch_kernels_in_order(self) -> None:
        """Must come before CUDA starts. With it, Megatron can begin a collective before the product that hides it."""
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    def open_store(self) -> tuple[str, int]:
        """Returns the host and port of a new store, at which the members of a process group meet."""
        host = ray.util.get_node_ip_address()
        store = TCPStore(host, 0, is_master=True, wait_for_workers=False, timeout=devices.COLLECTIVE_TIMEOUT)
        self._stores.append(store)
        return host, store.port

    def join(self, store_address: tuple[str, int], rank: int, world_size: int, gpu: bool, threads: int) -> None:
        """Joins torch's default process group."""
        host, port = store_address
        devices.use_threads(threads)
        worker_checks.check_devices(gpu, 1)
        if host.startswith("127."):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
        devices.prepare_for_training(gpu)
        with worker_checks.checking(NodeCheck.COLLECTIVE):
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if gpu else "gloo",
                store=TCPStore(host, port, timeout=devices.COLLECTIVE_TIMEOUT),
                rank=rank,
                world_size=world_size,
                timeout=devices.COLLECTIVE_TIMEOUT,
            )

    def start(self, config: BackendConfig, bucket_bytes: int, heartbeat: Address | None = None) -> StartedRank:
        """Builds the models from their pretrained files."""
        worker_checks.check_devices(config.gpu, 1)  # Ray makes this call also after `join` has failed.
        with worker_checks.importing():
            from nrl_trainer.backends.checkpoint import CheckpointWriter

            backend_class = _backend_class(config)
        worker_checks.check_ranks(config.gpu)
        self._config = config
        self._bucket_bytes = bucket_bytes
        self._heartbeat_address = heartbeat
        self._heartbeat = HeartbeatClient(heartbeat)
        self.model_state = ModelState(backend_class, config, proceed=self._heartbeat.proceed)
        dtype = devices.DTYPES[config.precision]
        self._sender = WeightSender(self.model_state.engine_shards, devices.device(config.gpu), dtype, bucket_bytes)
        self._writer = CheckpointWriter(self.model_state)
        return StartedRank(self.model_state.policy.dp_rank, self.model_state.packing_choice)

    def reset(self) -> None:
        """Builds the models anew."""
        self.release()
        self.start(self._config, self._bucket_bytes, self._heartbeat_address)

    def release(self) -> None:
        """Frees the models and their process groups."""
        for name in ("model_state", "_sender", "_writer"):
            vars(self).pop(name, None)
        if megatron := sys.modules.get("megatron.core.parallel_state"):
            megatron.destroy_model_parallel()
        for group in list(dist.distributed_c10d._world.pg_map):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)
        gc.collect()

    def gpu_name(self) -> str:
        return torch.cuda.get_device_name(devices.device(gpu=True))

    # Training

    def compute_logprobs(
        self, micro_batches: MicroBatches, role: ModelRole
    ) -> list[list[Sequence[float]]] | PassAborted | None:
        return self._run_pass(lambda: self.model_state.compute_logprobs(micro_batches, role))

    def train_step(
        self, micro_batches: MicroBatches, role: ModelRole, objective: Objective, lr: float | None
    ) -> RankMetrics | PassAborted:
        return self._run_pass(lambda: self.model_state.train_step(micro_batches, role, objective, lr))

    def snapshot_reference(self) -> None:
        self.model_state.snapshot_reference()

    def reset_optimizer(self) -> None:
        self.model_state.reset_optimizer()

    def offload(self, weights: bool) -> None:
        """Moves the optimizer's state, and with `weights` the models too, to host memory until the next pass."""
        if self._config.gpu:
            self.model_state.offload(weights=weights)

    def begin_trace(self) -> None:
        self._trace = Trace()

    def end_trace(self, file: Path) -> None:
        self._trace.write(file)

    def _run_pass(self, run: Callable[[], Result]) -> Result | PassAborted:
        """Returns `PassAborted`. Raised, it would pause the debugger, and the driver would not wait for all ranks."""
        self._heartbeat.reset()
        try:
            return run()
        except PassAborted:
            return PassAborted()

    # Sending weights to the engines; see `WeightSender`

    def buckets(self) -> list[Bucket]:
        return self._sender.buckets

    def connect_broadcast(self, rendezvous: Rendezvous) -> None:
        self._sender.connect(rendezvous)

    def begin_sync(self, shared: bool) -> None:
        self._sender.begin(shared)

    def compare_bucket(self, index: int) -> Bucket | None:
        return self._sender.compare(index)

    def forget_compared(self) -> None:
        self._sender.forget_compared()

    def broadcast_bucket(self, index: int, as_patch: bool) -> None:
        self._sender.broadcast(index, as_patch)

    def share_bucket(self, index: int, readers: int) -> list[GpuHandle | CpuHandle]:
        return self._sender.share(index, readers)

    def write_bucket(self, index: int, file: Path, as_patch: bool = False) -> None:
        self._sender.write(index, file, as_patch)

    def discard_bucket(self, file: Path) -> None:
        self._sender.discard(file)

    def end_sync(self) -> None:
        self._sender.end()

    # Checkpoints and the export

    def begin_save(self, folder: Path, contents: CheckpointContents, commit: CommitFn, copy: bool) -> None:
        self._writer.begin(folder, contents, commit, copy=copy)

    def save_result(self, seconds: float) -> SaveResult | None:
        return self._writer.written(seconds)

    def damaged_files(self, stored: StoredCheckpoint, names: list[str]) -> list[str]:
        return stored.damaged_files(names)

    def load(self, folder: Path, contents: CheckpointContents) -> CheckpointDamaged | None:
        """Loads a checkpoint, or returns `CheckpointDamaged`. Raised, that would pause the debugger."""
        from nrl_trainer.backends import checkpoint

        try:
            checkpoint.load(self.model_state, folder, contents)
        except CheckpointDamaged as damage:
            return CheckpointDamaged(damage.file_name)  # Without the frames, which hold the models.
        return None

    def export(self, folder: Path) -> None:
        """Writes the policy's weights, and its adapter if it has one, in Hugging Face's format."""
        device = devices.device(self._config.gpu)
        dtype = devices.DTYPES[self._config.export_precision]
        hf_config = self._config.read_hf_config()
        with with_untrained_weights(self.model_state.export_shards, self._config.model_path, hf_config) as get_shards:
            exporter = WeightSender(get_shards, device, dtype, self._bucket_bytes)
            exporter.export(folder)
        policy = self.model_state.policy
        if isinstance(policy, SupportsLora) and policy.adapters:
            exporter.export_adapter(policy.shards, folder / "adapter")


def _backend_class(config: BackendConfig) -> Callable[[BackendConfig], Backend]:
    if config.training.backend == "fsdp":
        from nrl_trainer.backends.fsdp.backend import FsdpBackend

        return FsdpBackend
    warnings.simplefilter("ignore", FutureWarning)  # They are between pinned libraries, so no user could mend them.
    if not config.gpu:
        from nrl_trainer.backends.megatron import cpu

        cpu.install()
    from nrl_trainer.backends.megatron.backend import MegatronBackend

    return MegatronBackend
