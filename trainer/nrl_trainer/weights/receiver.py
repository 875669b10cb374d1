"""An engine worker's part in a sync."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load, load_file
from torch import Tensor

from nrl_api.storage import fs
from nrl_trainer.weights.broadcast import Broadcast, Rendezvous
from nrl_trainer.weights.buckets import Bucket
from nrl_trainer.weights.shared_memory import CpuHandle, GpuHandle


@dataclass(frozen=True)
class BucketSource:
    """A bucket, and where to get it. None stands for the broadcast."""

    bucket: Bucket
    source: Path | GpuHandle | CpuHandle | None


class WeightReceiver:
    def __init__(self, device: torch.device, load: Callable[[dict[str, Tensor]], Iterable[str]]) -> None:
        """`load` copies weights into the model, and names the parameters that it wrote to."""
        self._device = device
        self._load = load
        self._updated: set[str] = set()
        self._broadcast: Broadcast | None = None
        self._buffer = torch.empty(0)

    def connect(self, meeting: Rendezvous, member: int) -> None:
        # The old group may still write to the old one.
        self._updated = set()
        self._buffer = torch.empty(0)
        if self._broadcast:
            self._broadcast.close()
        self._broadcast = Broadcast(meeting, member, self._device)

    @torch.no_grad()
    def receive(self, delivery: BucketSource) -> None:
        bucket = delivery.bucket
        source = delivery.source
        if isinstance(source, GpuHandle | CpuHandle):
            weights = bucket.weights(source.open(self._device))
        elif source:
            weights = load_file(source) if fs.on_disk(source) else load(fs.read(source))
        else:
            if len(self._buffer) < bucket.size:
                del self._buffer  # Before the larger one is made.
                self._buffer = torch.empty(bucket.size, dtype=torch.uint8, device=self._device)
            assert self._broadcast, "connect comes first"
            self._broadcast(self._buffer[: bucket.size])
            weights = bucket.weights(self._buffer)
        self._updated.update(self._load(weights))
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # The sender is about to reuse its buffer.

    def finish(self, parameters: Iterable[str]) -> None:
        if stale := sorted(set(parameters) - self._updated):
            raise RuntimeError(f"the weight update missed {len(stale)} of the engine's parameters, such as {stale[0]}")
        self._updated = set()
        self._buffer = torch.empty(0)
