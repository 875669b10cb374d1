"""Brings the trainer's weights to the engines, and hands shared devices back and forth."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray.exceptions import RayError

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError
from nrl_api.spec.rollout import Rollout, can_broadcast
from nrl_api.spec.root import TrainingSpec
from nrl_api.storage.ownership import OwnedFiles
from nrl_trainer import debugging
from nrl_trainer.actors.calls import gather
from nrl_trainer.weights.broadcast import Rendezvous
from nrl_trainer.weights.buckets import Bucket
from nrl_trainer.weights.receiver import BucketSource

_PAUSE_SECONDS = 0.05
_SYNC_FILES = ("step-*-bucket-*.safetensors", ".tmp??????")  # The second is the draft of safetensors.


def method_for(spec: TrainingSpec) -> str:
    method = spec.rollout.weight_sync.method
    cluster = spec.cluster
    can_share = not cluster.rollout and sys.platform == "linux"
    if method == "ipc" and not can_share:
        raise UserError("spec.rollout.weightSync.method: ipc needs Linux; use auto")
    if method != "auto":
        return method
    return "ipc" if can_share else "broadcast" if can_broadcast(cluster) else "checkpoint"


class WeightSynchronizer:
    def __init__(self, spec: TrainingSpec, ranks: list[Any], folder: Path, *, in_turns: bool) -> None:
        """`folder` is for the method `checkpoint`, and all pods must see it. `in_turns`, each side is offloaded while
        the other works.
        """
        self.method = method_for(spec)
        self.in_turns = in_turns
        self._rollout: Rollout = spec.rollout
        self._ranks = ranks
        self._folder = folder
        self._replicas: list[Any] = []
        self._meeting: Rendezvous | None = None  # Of `_replicas`.
        self._deadline = 0.0  # On the clock that stands still during a pause.
        if self.method == "checkpoint":
            OwnedFiles(folder.parent).claim(folder, _SYNC_FILES)
        self.buckets: list[Bucket] = gather([ranks[0].buckets.remote()])[0]

    def to_engines(self, replicas: list[Any], version: int) -> None:
        """In turns, both sides' weights are on the device together, but never Adam's state and the engine's cache."""
        if [*map(id, replicas)] != [*map(id, self._replicas)]:
            self._replicas = list(replicas)
            self._meeting = None
        if self.method == "broadcast" and not self._meeting:
            self._connect()
        with self._in_time():
            if self.in_turns:
                self._wait(rank.offload.remote(weights=False) for rank in self._ranks)
                self._wait(self._engines("wake", "weights"))
            self._wait(self._senders("begin", self.method == "ipc"))
            self._wait(replica.start_update.remote() for replica in self._replicas)
            for index, bucket in enumerate(self.buckets):
                self._move(version, index, bucket)
            self._wait([*self._senders("end"), *(replica.finish_update.remote(version) for replica in self._replicas)])
            if self.in_turns:
                self._wait(rank.offload.remote(weights=True) for rank in self._ranks)
                self._wait(self._engines("wake", "kv_cache"))

    def to_trainer(self, replicas: list[Any]) -> None:
        if self.in_turns:
            with self._in_time():
                self._wait(replica.engine.remote("sleep") for replica in replicas)

    def abandon(self) -> None:
        """After a sync that failed. The next one starts from the beginning."""
        if self._meeting:
            self._meeting.abandon()
        self._meeting = None

    def _connect(self) -> None:
        workers = self._rollout.tensor_parallel
        seconds = debugging.debug_timeout(self._rollout.weight_sync.timeout_seconds)
        with self._in_time():
            ((host, port),) = self._wait([self._ranks[0].open_store.remote()])
            self._meeting = meeting = Rendezvous(host, port, 1 + workers * len(self._replicas), seconds)
            joining = [
                each.engine.remote("connect", meeting, 1 + at * workers) for at, each in enumerate(self._replicas)
            ]
            self._wait([*self._senders("connect", meeting), *joining])

    def _move(self, version: int, index: int, bucket: Bucket) -> None:
        workers = self._rollout.tensor_parallel * len(self._replicas)
        if self.method == "broadcast":
            self._wait([*self._senders("broadcast", index), *self._deliver(bucket, [None] * workers)])
        elif self.method == "ipc":
            # Ranks and the engines' workers are in the same order, so each worker reads from the rank beside it.
            handles = self._wait(self._senders("share", index, workers // len(self._ranks)))
            self._wait(self._deliver(bucket, [handle for some in handles for handle in some]))
        else:
            file = (
                self._folder / f"step-{version}-bucket-{index}.safetensors"
            )  # A new name, which no NFS client caches.
            self._wait(self._senders("write", index, file))
            self._wait(self._deliver(bucket, [file] * workers))
            self._wait([self._ranks[0].sender.remote("discard", file)])

    def _deliver(self, bucket: Bucket, sources: list[Any]) -> list[Any]:
        deliveries = [BucketSource(bucket, source) for source in sources]
        size = self._rollout.tensor_parallel
        return [
            replica.engine.remote("update_weights", deliveries[at * size : (at + 1) * size])
            for at, replica in enumerate(self._replicas)
        ]

    def _senders(self, method: str, *arguments: object) -> list[Any]:
        return [rank.sender.remote(method, *arguments) for rank in self._ranks]

    def _engines(self, method: str, *arguments: object) -> list[Any]:
        return [replica.engine.remote(method, *arguments) for replica in self._replicas]

    def _wait(self, references: Iterable[Any]) -> list[Any]:
        asked = list(references)
        while True:
            try:
                return gather(asked, time.monotonic() + self._deadline - debugging.CLOCK.now())
            except TimeoutError as error:
                if isinstance(error, RayError) or debugging.CLOCK.now() >= self._deadline:
                    raise
                time.sleep(_PAUSE_SECONDS)

    @contextmanager
    def _in_time(self) -> Iterator[None]:
        seconds = self._rollout.weight_sync.timeout_seconds
        self._deadline = debugging.CLOCK.now() + seconds
        try:
            yield
        except TimeoutError as error:
            raise RetryableError(
                f"spec.rollout.weightSync: the sync by {self.method} did not end in {seconds} s ({error}); "
                "raise timeoutSeconds, or try another method",
                Cause.STALLED,
            ) from None
