"""A rank's part in putting weights together, a bucket at a time. All ranks make each call together."""

import errno
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor

from nrl_api.storage import fs
from nrl_trainer.hub.weight_files import Shape
from nrl_trainer.weights.broadcast import Broadcast, Rendezvous
from nrl_trainer.weights.buckets import Bucket, plan
from nrl_trainer.weights.shards import Shard, by_name
from nrl_trainer.weights.shared_memory import CpuHandle, GpuHandle, SharedBuffer


class WeightSender:
    def __init__(self, pieces: Callable[[], list[Shard]], device: torch.device, dtype: torch.dtype, limit: int) -> None:
        self._source = pieces
        self._device = device
        self._first = dist.get_rank() == 0
        known: list[dict[str, Shape]] = [{}] * dist.get_world_size()
        dist.all_gather_object(known, {piece.name: piece.global_shape for piece in pieces()})
        self.buckets = plan({name: shape for shapes in known for name, shape in shapes.items()}, dtype, limit)
        self._pieces: dict[str, list[Shard]] = {}
        self._buffer = torch.empty(0)
        self._shared: SharedBuffer | None = None
        self._spare: SharedBuffer | None = (
            None  # On a CPU it is kept: to fault its pages in again takes most of a sync.
        )
        self._broadcast: Broadcast | None = None

    def connect(self, meeting: Rendezvous) -> None:
        if self._first:
            if self._broadcast:
                self._broadcast.close()
            self._broadcast = Broadcast(meeting, 0, self._device)

    def begin(self, shared: bool = False) -> None:
        """The one buffer is all the memory that a sync takes."""
        size = max(bucket.size for bucket in self.buckets)
        self._shared = (self._spare or SharedBuffer(size, self._device)) if shared else None
        self._buffer = (
            self._shared.tensor if self._shared else torch.empty(size, dtype=torch.uint8, device=self._device)
        )
        self._pieces = by_name(piece for piece in self._source() if not piece.is_replica)

    def broadcast(self, index: int) -> None:
        filled = self._assemble(self.buckets[index], everywhere=False)
        if self._broadcast:
            self._broadcast(filled)

    def share(self, index: int, readers: int) -> list[GpuHandle | CpuHandle]:
        assert self._shared, "begin(shared=True) comes first"
        self._assemble(self.buckets[index], everywhere=True)
        return [self._shared.handle() for _ in range(readers)]

    def write(self, index: int, file: Path) -> None:
        filled = self._assemble(self.buckets[index], everywhere=False)
        if self._first:
            _write(self.buckets[index].weights(filled.cpu()), file)

    def discard(self, file: Path) -> None:
        fs.remove(file)
        if fs.on_disk(file):
            with suppress(OSError):  # NFS keeps a file that a reader still has mapped.
                file.parent.rmdir()

    def end(self) -> None:
        if self._device.type == "cpu":
            self._spare = self._shared or self._spare
        self._pieces = {}
        self._buffer = torch.empty(0)
        self._shared = None
        if self._device.type == "cuda":
            torch.cuda.ipc_collect()

    def export(self, folder: Path) -> None:
        """Writes the weights as transformers reads them."""
        count = len(self.buckets)
        files = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        self.begin()
        for index, file in enumerate(files):
            self.write(index, folder / (file if count > 1 else "model.safetensors"))
        self.end()
        if self._first and count > 1:
            homes = {name: file for bucket, file in zip(self.buckets, files, strict=True) for name in bucket.shapes}
            with fs.writing(folder / "model.safetensors.index.json") as index_file:
                index_file.write(json.dumps({"metadata": {}, "weight_map": homes}).encode())

    def export_adapter(self, pieces: Callable[[], list[Shard]], folder: Path) -> None:
        """Writes those as PEFT reads them: in one file, and in float32."""
        whole = WeightSender(pieces, self._device, torch.float32, sys.maxsize)
        whole.begin()
        whole.write(0, folder / "adapter_model.safetensors")
        whole.end()

    @torch.no_grad()
    def _assemble(self, bucket: Bucket, *, everywhere: bool) -> Tensor:
        """Each rank writes its pieces among zeros. Summed as integers, that gives every bit, under any layout."""
        filled = self._buffer[: bucket.size].zero_()
        for name, weight in bucket.weights(filled).items():
            for piece in self._pieces.get(name, ()):
                weight[piece.slices].copy_(piece.values())
        if everywhere:
            dist.all_reduce(filled.view(torch.int32))
        else:
            dist.reduce(filled.view(torch.int32), dst=0)
        return filled


def _write(weights: dict[str, Tensor], file: Path) -> None:
    if not fs.on_disk(file):
        fs.replace(file, save(weights, {"format": "pt"}))
        return
    file.parent.mkdir(exist_ok=True)
    try:
        save_file(weights, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(errno.EIO, f"cannot write {file}: {error}") from None
    with suppress(PermissionError):  # A mounted bucket has one mode for all files.
        file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors would keep it from everyone else.
