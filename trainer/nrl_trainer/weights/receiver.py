"""The engine's end of a weight sync. New weights enter every engine through `WeightReceiver.receive`."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load, load_file
from torch import Tensor

from nrl_api.storage import fs
from nrl_trainer.weights import patches
from nrl_trainer.weights.broadcast import BroadcastGroup, Rendezvous
from nrl_trainer.weights.buckets import Bucket
from nrl_trainer.weights.shared_memory import CpuHandle, GpuHandle

# Copies weights, by their Hugging Face names, into an engine's model. Returns the names of the parameters it wrote to.
LoadWeights = Callable[[dict[str, Tensor]], Iterable[str]]


@dataclass(frozen=True)
class BucketSource:
    """A bucket, and where to get it: from a file, from shared memory, or with None from the broadcast."""

    bucket: Bucket
    source: Path | GpuHandle | CpuHandle | None
    patch: Bucket | None = None  # If there is one, the source has it in place of the bucket.


class WeightReceiver:
    """Fetches buckets for one worker of an engine, and checks that an update leaves no parameter stale."""

    def __init__(self, model: torch.nn.Module, device: torch.device, load_weights: LoadWeights) -> None:
        self._model = model
        self._device = device
        self._load_weights = load_weights
        self._updated: set[str] = set()
        self._group: BroadcastGroup | None = None
        self._buffer = torch.empty(0)

    def connect(self, rendezvous: Rendezvous, member: int) -> None:
        """Joins a new broadcast group, and forgets any unfinished update."""
        self._updated = set()
        self._buffer = torch.empty(0)  # The old group may still write to the old buffer.
        if self._group:
            self._group.close()
        self._group = BroadcastGroup(rendezvous, member, self._device)

    @torch.no_grad()
    def receive(self, bucket_source: BucketSource) -> None:
        """Fetches one bucket, and copies its weights into the model."""
        bucket = bucket_source.patch or bucket_source.bucket
        source = bucket_source.source
        if isinstance(source, GpuHandle | CpuHandle):
            weights = bucket.weights(source.open(self._device))
        elif source:
            weights = load_file(source) if fs.on_disk(source) else load(fs.read(source))
        else:
            weights = self._receive_broadcast(bucket)
        if bucket_source.patch:
            weights = patches.expand_patch(weights, bucket_source.bucket, self._device)
        with patches.CopiesSkipNan(self._model_tensors()) if bucket_source.patch else nullcontext():
            self._updated.update(self._load_weights(weights))
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # The sender is about to reuse its buffer.

    def checksum(self) -> int:
        """Returns a hash of all that the model holds."""
        return patches.checksum(self._model_tensors(), self._device)

    def finish(self, parameters: Iterable[str]) -> None:
        """Ends an update. Raises unless it has written to all of `parameters`."""
        if stale := sorted(set(parameters) - self._updated):
            raise RuntimeError(f"the weight update missed {len(stale)} of the engine's parameters, such as {stale[0]}")
        self._updated = set()
        self._buffer = torch.empty(0)

    def _model_tensors(self) -> list[Tensor]:
        return [*self._model.parameters(), *self._model.buffers()]

    def _receive_broadcast(self, bucket: Bucket) -> dict[str, Tensor]:
        if len(self._buffer) < bucket.size or not len(self._buffer):  # An empty patch too must be on the device.
            del self._buffer  # Freed before the larger one is made.
            self._buffer = torch.empty(bucket.size, dtype=torch.uint8, device=self._device)
        assert self._group, "connect comes first"
        self._group.broadcast(self._buffer[: bucket.size])
        return bucket.weights(self._buffer)
