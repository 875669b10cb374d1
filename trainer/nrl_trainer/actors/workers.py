"""The processes that Ray starts. Each holds one backend rank or one engine, and imports only what that needs."""

import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from nrl_api.storage.checkpoints import CheckpointDamaged, StoredCheckpoint
from nrl_trainer import debugging
from nrl_trainer.node_checks import infiniband, worker_checks
from nrl_trainer.node_checks.protocol import NodeCheck
from nrl_trainer.samples import Completion, Request

with worker_checks.importing():
    import ray
    import torch
    import torch.distributed as dist
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    from nrl_trainer import devices
    from nrl_trainer.actors.download_relay import Download
    from nrl_trainer.actors.heartbeat import Address, HeartbeatClient
    from nrl_trainer.algorithms.objectives import Objective
    from nrl_trainer.algorithms.training_batch import ModelRole
    from nrl_trainer.backends.fsdp.lora import SupportsLora
    from nrl_trainer.backends.model_state import MicroBatches, ModelState
    from nrl_trainer.backends.protocol import (
        Backend,
        BackendConfig,
        CheckpointContents,
        CommitFn,
        PassAborted,
        RankMetrics,
        SaveResult,
    )
    from nrl_trainer.engines.engine_loop import EngineLoop
    from nrl_trainer.engines.protocol import Engine, EngineConfig
    from nrl_trainer.metrics.tracing import Trace
    from nrl_trainer.weights.sender import WeightSender

Result = TypeVar("Result")


@debugging.with_post_mortem
class Worker:
    def whereabouts(self) -> tuple[str, list[str]]:
        """Its pod, and the GPUs that Ray gave it."""
        return ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]

    def prepare(self, title: str, folder: Path, downloads: Sequence[Download], nccl_crosses_pods: bool = False) -> None:
        debugging.register_process(folder, title)
        if nccl_crosses_pods:
            infiniband.require_lockable_memory()
        for download in downloads:
            download.fetch()

    def best_precision(self, gpu: bool) -> devices.Precision:
        worker_checks.check_devices(gpu, 1)
        return devices.best_precision(gpu)

    def gpu_bytes(self) -> int:
        worker_checks.check_devices(True, 1)
        return int(torch.cuda.get_device_properties(devices.device(gpu=True)).total_memory)


@debugging.with_post_mortem
class TrainWorker(Worker):
    trainee: ModelState

    def __init__(self) -> None:
        self._stores: list[TCPStore] = []  # One closes once nothing refers to it.

    def launch_kernels_in_order(self) -> None:
        """Call before CUDA starts. Megatron relies on it to begin a collective before the product that hides it."""
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    def open_store(self) -> tuple[str, int]:
        """On the first rank: where a group's members meet. Port 0 lets the system choose one that is free."""
        host = ray.util.get_node_ip_address()
        store = TCPStore(host, 0, is_master=True, wait_for_workers=False, timeout=devices.COLLECTIVE_TIMEOUT)
        self._stores.append(store)
        return host, store.port

    def join(self, store: tuple[str, int], rank: int, ranks: int, gpu: bool, threads: int) -> None:
        devices.use_threads(threads)
        worker_checks.check_devices(gpu, 1)
        if store[0].startswith("127."):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
        devices.prepare_for_training(gpu)
        with worker_checks.checking(NodeCheck.COLLECTIVE):
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if gpu else "gloo",
                store=TCPStore(*store, timeout=devices.COLLECTIVE_TIMEOUT),
                rank=rank,
                world_size=ranks,
                timeout=devices.COLLECTIVE_TIMEOUT,
            )

    def start(self, config: BackendConfig, bucket_bytes: int, heartbeat: Address | None = None) -> int:
        """Returns the share of each batch that it works on."""
        worker_checks.check_devices(config.gpu, 1)  # Ray makes this call also after `join` has failed.
        with worker_checks.importing():
            from nrl_trainer.backends.checkpoint import CheckpointWriter

            kind = _backend(config)
        worker_checks.check_ranks(config.gpu)
        self._start_arguments = config, bucket_bytes, heartbeat
        self._heartbeat = HeartbeatClient(heartbeat)
        self.trainee = ModelState(kind, config, proceed=self._heartbeat.proceed)
        self._gpu = config.gpu
        dtype = devices.DTYPES[config.precision]
        self._sender = WeightSender(self.trainee.engine_shards, devices.device(config.gpu), dtype, bucket_bytes)
        self._export_dtype = devices.DTYPES[config.export_precision]
        self._bucket_bytes = bucket_bytes
        self._writer = CheckpointWriter(self.trainee)
        return self.trainee.policy.dp_rank

    def gpu_name(self) -> str:
        return torch.cuda.get_device_name(devices.device(gpu=True))

    def read(self, packs: MicroBatches, which: ModelRole) -> list[list[list[float]]] | PassAborted | None:
        return self._run_pass(lambda: self.trainee.compute_logprobs(packs, which))

    def learn(
        self, packs: MicroBatches, which: ModelRole, objective: Objective, rate: float | None
    ) -> RankMetrics | PassAborted:
        return self._run_pass(lambda: self.trainee.train_step(packs, which, objective, rate))

    def _run_pass(self, run: Callable[[], Result]) -> Result | PassAborted:
        """Returns `PassAborted`. Raised, it would pause the debugger, and the driver would not wait for all ranks."""
        self._heartbeat.reset()
        try:
            return run()
        except PassAborted:
            return PassAborted()

    def begin_trace(self) -> None:
        self._trace = Trace()

    def end_trace(self, file: Path) -> None:
        self._trace.write(file)

    def snapshot_reference(self) -> None:
        self.trainee.snapshot_reference()

    def reset_optimizer(self) -> None:
        self.trainee.reset_optimizer()

    def sender(self, method: str, *arguments: object) -> Any:
        return getattr(self._sender, method)(*arguments)

    def buckets(self) -> Any:
        return self._sender.buckets

    def offload(self, weights: bool) -> None:
        """Until the next step. On a CPU there is nowhere else to go."""
        if self._gpu:
            self.trainee.offload(weights=weights)

    def export(self, folder: Path) -> None:
        exporter = WeightSender(
            self.trainee.export_shards, devices.device(self._gpu), self._export_dtype, self._bucket_bytes
        )
        exporter.export(folder)
        if isinstance(policy := self.trainee.policy, SupportsLora) and policy.adapters:
            exporter.export_adapter(policy.shards, folder / "adapter")

    def save(self, folder: Path, contents: CheckpointContents, commit: CommitFn, copy: bool) -> None:
        self._writer.begin(folder, contents, commit, copy=copy)

    def written(self, seconds: float) -> SaveResult | None:
        return self._writer.written(seconds)

    def damaged_files(self, stored: StoredCheckpoint, names: list[str]) -> list[str]:
        return stored.damaged_files(names)

    def load(self, folder: Path, contents: CheckpointContents) -> CheckpointDamaged | None:
        """Returns `CheckpointDamaged`. Raised, it would pause the debugger."""
        from nrl_trainer.backends import checkpoint

        try:
            checkpoint.load(self.trainee, folder, contents)
        except CheckpointDamaged as damage:
            return CheckpointDamaged(damage.file_name)  # Without the frames that hold the trainee.
        return None

    def reset(self) -> None:
        """Builds the models anew, after it has freed them and their process groups."""
        self.release()
        self.start(*self._start_arguments)

    def release(self) -> None:
        for name in ("trainee", "_sender", "_writer"):
            vars(self).pop(name, None)
        if megatron := sys.modules.get("megatron.core.parallel_state"):
            megatron.destroy_model_parallel()
        for group in list(dist.distributed_c10d._world.pg_map):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)
        gc.collect()


@debugging.with_post_mortem
class EngineWorker(Worker):
    def start(self, config: EngineConfig, gpus: Sequence[str], threads: int, _prepared: None = None) -> None:
        if gpus:  # Beside the trainer, Ray has given them to its ranks.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if not config.gpu:
            devices.keep_freed_memory()
        width = config.rollout.tensor_parallel
        worker_checks.check_devices(config.gpu, width)
        # An engine imports its library itself, once it has set the variables that vLLM reads at that moment.
        with worker_checks.importing():
            self._background = EngineLoop(lambda: _engine(config, max(1, threads // width)))

    def submit(self, ticket: int, requests: Sequence[Request]) -> int:
        self._background.submit(ticket, requests)
        return ticket

    def collect(self, ticket: int, seconds: float | None = None) -> list[Completion] | int:
        return self._background.collect(ticket, seconds)

    def begin_trace(self) -> None:
        self._trace = self._background.call(Trace)

    def end_trace(self, file: Path) -> None:
        self._background.call(self._trace.write, file)

    def halt(self) -> None:
        self._background.pause()

    def start_update(self) -> None:
        self._background.start_update()

    def finish_update(self, version: int) -> None:
        self._background.finish_update(version)

    def engine(self, method: str, *arguments: object) -> None:
        self._background.call(getattr(self._background.engine, method), *arguments)


def _backend(config: BackendConfig) -> Callable[[BackendConfig], Backend]:
    if config.training.backend == "fsdp":
        from nrl_trainer.backends.fsdp.backend import FsdpBackend

        return FsdpBackend
    warnings.simplefilter("ignore", FutureWarning)  # Between pinned libraries, so nothing that a user could mend.
    if not config.gpu:
        from nrl_trainer.backends.megatron import cpu

        cpu.install()
    from nrl_trainer.backends.megatron.backend import MegatronBackend

    return MegatronBackend


def _engine(config: EngineConfig, threads: int) -> Engine:
    engine: Engine
    devices.use_threads(threads)
    if config.rollout.engine == "vllm":
        from nrl_trainer.engines.vllm.engine import VllmEngine

        engine = VllmEngine(config)
    else:
        from nrl_trainer.engines.transformers_engine import TransformersEngine

        engine = TransformersEngine(config)
    devices.use_threads(threads)  # vLLM sets its own count as it starts.
    return engine
