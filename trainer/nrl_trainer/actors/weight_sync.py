"""Brings the trainer's new weights to the engines, a bucket at a time, and hands colocated GPUs back and forth.

train workers (`weights/sender.py`)                      engines (`Engine.update_weights`, `weights/receiver.py`)
gather the shards of a bucket ──── ipc: shared memory ─────> copy the bucket's tensors into the model
                              ──── broadcast: NCCL or Gloo ─>
                              ──── checkpoint: a file ──────>

For a delta sync (`weights/patches.py`), the first sync is whole. The second is a trial, which sends patches and then
the whole weights. Later ones send patches only if those left the same bits in the engines, and took less time.
"""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from ray.exceptions import RayError

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError
from nrl_api.spec.rollout import can_broadcast
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.ownership import OwnedFiles
from nrl_trainer import debugging
from nrl_trainer.actors.calls import Handle, Ref, Result, gather, remote, result_of
from nrl_trainer.actors.engine_worker import EngineWorker
from nrl_trainer.actors.train_worker import TrainWorker
from nrl_trainer.weights.broadcast import Rendezvous
from nrl_trainer.weights.buckets import Bucket
from nrl_trainer.weights.receiver import BucketSource
from nrl_trainer.weights.shared_memory import CpuHandle, GpuHandle

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.05
_SYNC_FILES = ("step-*-bucket-*.safetensors", ".tmp??????")  # The second is safetensors' temporary file.


def method_for(spec: TrainingSpec) -> str:
    """Returns `rollout.weightSync.method`, or for `auto` the fastest one that the run's layout allows."""
    method = spec.rollout.weight_sync.method
    can_share_memory = not spec.cluster.rollout and sys.platform == "linux"
    if method == "ipc" and not can_share_memory:
        raise UserError("spec.rollout.weightSync.method: ipc needs Linux; use auto")
    if method != "auto":
        return method
    if can_share_memory:
        return "ipc"
    return "broadcast" if can_broadcast(spec.cluster) else "checkpoint"


class WeightSynchronizer:
    """Directs the train workers and the engines through a weight sync."""

    def __init__(self, spec: TrainingSpec, workers: list[Handle[TrainWorker]], folder: Path, *, offloads: bool) -> None:
        """`folder` is for the method `checkpoint`, and all pods must see it.

        With `offloads`, the two sides are colocated, and each is offloaded while the other works.
        """
        self.method = method_for(spec)
        self.offloads = offloads
        self._tensor_parallel = spec.rollout.tensor_parallel
        self._timeout_seconds = spec.rollout.weight_sync.timeout_seconds
        self._workers = workers
        self._folder = folder
        self._engines: list[Handle[EngineWorker]] = []
        self._rendezvous: Rendezvous | None = None  # Of the broadcast to `_engines`.
        self._deadline = 0.0  # On the clock that stands still during a pause.
        if self.method == "checkpoint":
            OwnedFiles(folder.parent).claim(folder, _SYNC_FILES)
        self.buckets = result_of(remote(workers[0], TrainWorker.buckets))
        self.sent_bytes = 0  # To each engine, in the last sync.
        self._forces_delta = bool(spec.rollout.weight_sync.delta)
        is_bfloat16 = self.buckets[0].dtype == torch.bfloat16
        if self._forces_delta and not is_bfloat16:
            raise UserError("spec.rollout.weightSync.delta: needs bfloat16, which these devices lack; remove it")
        # The indices of the buckets that may be sent as patches.
        self._patched_buckets = set(range(len(self.buckets))) if spec.may_sync_deltas and is_bfloat16 else set()
        self._has_tried_patches = False
        self._engines_have_last_weights = False

    def update_engines(self, engines: Sequence[Handle[EngineWorker]], version: int) -> None:
        """Gives the engines the trainer's weights.

        With offloading, both sides' weights are on the GPUs together, but never Adam's state and the KV cache.
        """
        engines_have_changed = list(map(id, engines)) != list(map(id, self._engines))
        if engines_have_changed:
            self._engines = list(engines)
            self._rendezvous = None
        may_patch = self._engines_have_last_weights and not engines_have_changed
        self._engines_have_last_weights = False
        if self.method == "broadcast" and not self._rendezvous:
            self._connect_broadcast()
        workers = self._workers
        with self._time_limit():
            if self.offloads:
                self._wait(remote(worker, TrainWorker.offload, weights=False) for worker in workers)
                self._wait(remote(engine, EngineWorker.wake, "weights") for engine in engines)
            self._wait(remote(worker, TrainWorker.begin_sync, self.method == "ipc") for worker in workers)
            self._wait(remote(engine, EngineWorker.start_update) for engine in engines)
            self.sent_bytes = 0
            if may_patch and self._patched_buckets and not self._has_tried_patches:
                self._try_patches(version)
            else:
                self._send_buckets(version, may_patch=may_patch)
            ending = [remote(worker, TrainWorker.end_sync) for worker in workers]
            ending += [remote(engine, EngineWorker.finish_update, version) for engine in engines]
            self._wait(ending)
            if self.offloads:
                self._wait(remote(worker, TrainWorker.offload, weights=True) for worker in workers)
                self._wait(remote(engine, EngineWorker.wake, "kv_cache") for engine in engines)
        self._engines_have_last_weights = True

    def offload_engines(self, engines: Sequence[Handle[EngineWorker]]) -> None:
        """Frees colocated GPUs for the trainer, until the next `update_engines`."""
        if self.offloads:
            with self._time_limit():
                self._wait(remote(engine, EngineWorker.sleep) for engine in engines)

    def abort(self) -> None:
        """Gives up a sync that has failed. The next one starts from the beginning."""
        if self._rendezvous:
            self._rendezvous.abandon()
        self._rendezvous = None

    def _connect_broadcast(self) -> None:
        """Forms a process group of the first train worker, which is member 0, and all workers of all engines."""
        timeout_seconds = debugging.debug_timeout(self._timeout_seconds)
        with self._time_limit():
            opening = remote(self._workers[0], TrainWorker.open_store)
            host, port = self._wait([opening])[0]
            rendezvous = Rendezvous(host, port, 1 + self._tensor_parallel * len(self._engines), timeout_seconds)
            self._rendezvous = rendezvous
            joining = [
                remote(engine, EngineWorker.connect_broadcast, rendezvous, 1 + index * self._tensor_parallel)
                for index, engine in enumerate(self._engines)
            ]
            joining += [remote(worker, TrainWorker.connect_broadcast, rendezvous) for worker in self._workers]
            self._wait(joining)

    def _try_patches(self, version: int) -> None:
        """Sends the weights both ways, and decides how later syncs do. The engines do not generate in between."""
        began = debugging.CLOCK.now()
        patched_buckets = self._send_buckets(version, may_patch=True)
        delta_seconds = debugging.CLOCK.now() - began
        delta_share = self.sent_bytes / sum(bucket.size for bucket in self.buckets)
        is_exact = True
        whole_seconds = 0.0
        if patched_buckets:
            patched_checksums = self._checksums()
            began = debugging.CLOCK.now()
            self._deadline = began + self._timeout_seconds
            for index in range(len(self.buckets)):
                self._send_bucket(version, index)
            whole_seconds = debugging.CLOCK.now() - began
            is_exact = self._checksums() == patched_checksums
        if self._forces_delta and not is_exact:
            raise UserError("spec.rollout.weightSync.delta: the engine cannot load patches of this model; remove it")

        if not patched_buckets:
            log.info("Weights are sent whole, since too many of them change in a step")
        elif not is_exact:
            log.info("Weights are sent whole, since the engine cannot load patches of this model")
            patched_buckets.clear()
        elif delta_seconds >= whole_seconds and not self._forces_delta:
            log.info("Weights are sent whole, which took %.2f s, and patches %.2f s", whole_seconds, delta_seconds)
            patched_buckets.clear()
        else:
            message = "Only changed weights are sent: %.1f%% of the bytes, in %.2f s instead of %.2f s"
            log.info(message, 100 * delta_share, delta_seconds, whole_seconds)
        self._patched_buckets = patched_buckets  # The trial says nothing of a bucket that it has sent whole.
        self._has_tried_patches = True
        if not patched_buckets:
            self._wait(remote(worker, TrainWorker.forget_compared) for worker in self._workers)

    def _checksums(self) -> list[list[int]]:
        return self._wait(remote(engine, EngineWorker.checksums) for engine in self._engines)

    def _send_buckets(self, version: int, *, may_patch: bool) -> set[int]:
        """Sends each bucket or its patch, and returns the indices of those that went as patches."""
        patched_buckets = set()
        for index in range(len(self.buckets)):
            patch = None
            if index in self._patched_buckets:  # Also without `may_patch`, since the next sync starts from this one.
                patch = self._wait(remote(worker, TrainWorker.compare_bucket, index) for worker in self._workers)[0]
            if patch and may_patch:
                self._send_bucket(version, index, patch)
                patched_buckets.add(index)
            else:
                self._send_bucket(version, index)
        return patched_buckets

    def _send_bucket(self, version: int, index: int, patch: Bucket | None = None) -> None:
        workers = self._workers
        bucket = self.buckets[index]
        as_patch = patch is not None
        self.sent_bytes += (patch or bucket).size
        num_receivers = self._tensor_parallel * len(self._engines)
        if self.method == "broadcast":
            sending = [remote(worker, TrainWorker.broadcast_bucket, index, as_patch) for worker in workers]
            self._wait(sending + self._receive_bucket(bucket, [None] * num_receivers, patch))
        elif self.method == "ipc":
            # Train workers and the engines' workers are in the same order, so each reads from its own device.
            readers = num_receivers // len(workers)
            shared = self._wait(remote(worker, TrainWorker.share_bucket, index, readers) for worker in workers)
            self._wait(self._receive_bucket(bucket, [handle for handles in shared for handle in handles]))
        else:
            # Each file has a new name, which no NFS client has cached.
            file = self._folder / f"step-{version}-bucket-{index}{'-patch' if patch else ''}.safetensors"
            self._wait(remote(worker, TrainWorker.write_bucket, index, file, as_patch) for worker in workers)
            self._wait(self._receive_bucket(bucket, [file] * num_receivers, patch))
            self._wait([remote(workers[0], TrainWorker.discard_bucket, file)])

    def _receive_bucket(
        self, bucket: Bucket, locations: Sequence[Path | GpuHandle | CpuHandle | None], patch: Bucket | None = None
    ) -> list[Ref[None]]:
        """Has the engines load a bucket. Each worker of each engine has a location, where None is the broadcast."""
        sources = [BucketSource(bucket, location, patch) for location in locations]
        size = self._tensor_parallel
        return [
            remote(engine, EngineWorker.update_weights, sources[index * size : (index + 1) * size])
            for index, engine in enumerate(self._engines)
        ]

    def _wait(self, calls: Iterable[Ref[Result]]) -> list[Result]:
        """Returns the calls' results, or raises at the sync's deadline, which a pause in a debugger moves."""
        refs = list(calls)
        while True:
            try:
                return gather(refs, time.monotonic() + self._deadline - debugging.CLOCK.now())
            except TimeoutError as error:
                if isinstance(error, RayError) or debugging.CLOCK.now() >= self._deadline:
                    raise
                time.sleep(_RETRY_SECONDS)

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        self._deadline = debugging.CLOCK.now() + self._timeout_seconds
        try:
            yield
        except TimeoutError as error:
            raise RetryableError(
                f"spec.rollout.weightSync: the sync by {self.method} did not end in {self._timeout_seconds} s "
                f"({error}); raise timeoutSeconds, or try another method",
                Cause.STALLED,
            ) from None
