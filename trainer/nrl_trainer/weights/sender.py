"""The trainer's end of a weight sync or an export: assembles full weights from shards, one bucket at a time.

`begin` ──> for each bucket: perhaps `compare`, and then `broadcast`, `share` or `write` ──> `end`
"""

import errno
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor

from nrl_api.storage import fs
from nrl_trainer.weights.broadcast import BroadcastGroup, Rendezvous
from nrl_trainer.weights.buckets import Bucket, plan_buckets
from nrl_trainer.weights.patches import Patch, PatchMaker
from nrl_trainer.weights.shards import Shard, group_by_name
from nrl_trainer.weights.shared_memory import CpuHandle, GpuHandle, SharedBuffer

Value = TypeVar("Value")


class WeightSender:
    """Sends or writes the weights that `get_shards` returns. All ranks make each call together, but for `discard`."""

    def __init__(
        self, get_shards: Callable[[], list[Shard]], device: torch.device, dtype: torch.dtype, bucket_bytes: int
    ) -> None:
        self._get_shards = get_shards
        self._device = device
        self._is_first_rank = dist.get_rank() == 0
        shards = get_shards()
        shapes = merged_over_ranks({shard.name: shard.global_shape for shard in shards})
        own_dtypes = merged_over_ranks({shard.name: shard.tensor.dtype for shard in shards if shard.keeps_dtype})
        self.buckets = plan_buckets(shapes, dtype, bucket_bytes, own_dtypes)
        self._shards: dict[str, list[Shard]] = {}
        self._buffer = torch.empty(0)
        self._shared: SharedBuffer | None = None
        # On a CPU the shared buffer is kept between syncs: to fault its pages in again takes most of a sync.
        self._kept_shared: SharedBuffer | None = None
        self._group: BroadcastGroup | None = None
        self._patch_maker = PatchMaker(device)
        self._patch: Patch | None = None

    def connect(self, rendezvous: Rendezvous) -> None:
        """Has rank 0 join a new broadcast group."""
        if self._is_first_rank:
            if self._group:
                self._group.close()
            self._group = BroadcastGroup(rendezvous, 0, self._device)

    def begin(self, shared: bool = False) -> None:
        """Allocates the one buffer, which is all the memory that a sync takes. If `shared`, engines can map it."""
        size = max(bucket.size for bucket in self.buckets)
        if shared:
            self._shared = self._kept_shared or SharedBuffer(size, self._device)
            self._buffer = self._shared.tensor
        else:
            self._shared = None
            self._buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._shards = group_by_name(shard for shard in self._get_shards() if not shard.is_replica)

    def compare(self, index: int) -> Bucket | None:
        """Makes a patch of a bucket's changes since the last call for it. Returns its layout, or None without one."""
        self._patch = self._patch_maker.make_patch(self.buckets[index], self._shards)
        return self._patch.bucket if self._patch else None

    def forget_compared(self) -> None:
        """Frees the host memory that `compare` has taken."""
        self._patch_maker = PatchMaker(self._device)

    def broadcast(self, index: int, as_patch: bool = False) -> None:
        """Assembles a bucket, or the patch that `compare` has just made, on rank 0, which broadcasts it."""
        filled = self._assemble(*self._contents(index, as_patch), on_all_ranks=False)
        if self._group:
            self._group.broadcast(filled)

    def share(self, index: int, readers: int) -> list[GpuHandle | CpuHandle]:
        """Assembles a bucket on every rank, and returns a handle to it for each engine worker on this rank's device."""
        assert self._shared, "begin(shared=True) comes first"
        self._assemble(self.buckets[index], self._shards, on_all_ranks=True)
        return [self._shared.handle() for _ in range(readers)]

    def write(self, index: int, file: Path, as_patch: bool = False) -> None:
        """Assembles a bucket or its patch on rank 0, which writes it as a safetensors file."""
        bucket, shards = self._contents(index, as_patch)
        filled = self._assemble(bucket, shards, on_all_ranks=False)
        if self._is_first_rank:
            _write_safetensors(bucket.weights(filled.cpu()), file)

    def discard(self, file: Path) -> None:
        """Removes a file that the engines have read, and its folder if that is then empty."""
        fs.remove(file)
        if fs.on_disk(file):
            with suppress(OSError):  # NFS keeps a file that a reader still has mapped.
                file.parent.rmdir()

    def end(self) -> None:
        """Frees the buffer."""
        if self._device.type == "cpu":
            self._kept_shared = self._shared or self._kept_shared
        self._shards = {}
        self._patch = None
        self._buffer = torch.empty(0)
        self._shared = None
        if self._device.type == "cuda":
            torch.cuda.ipc_collect()

    def export(self, folder: Path) -> None:
        """Writes the weights as transformers reads them."""
        count = len(self.buckets)
        if count == 1:
            file_names = ["model.safetensors"]
        else:
            file_names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        self.begin()
        for index, file_name in enumerate(file_names):
            self.write(index, folder / file_name)
        self.end()
        if self._is_first_rank and count > 1:
            files = zip(self.buckets, file_names, strict=True)
            weight_map = {name: file_name for bucket, file_name in files for name in bucket.shapes}
            with fs.writing(folder / "model.safetensors.index.json") as index_file:
                index_file.write(json.dumps({"metadata": {}, "weight_map": weight_map}).encode())

    def export_adapter(self, get_shards: Callable[[], list[Shard]], folder: Path) -> None:
        """Writes an adapter's weights as PEFT reads them: in one file, and in float32."""
        sender = WeightSender(get_shards, self._device, torch.float32, bucket_bytes=sys.maxsize)
        sender.begin()
        sender.write(0, folder / "adapter_model.safetensors")
        sender.end()

    def _contents(self, index: int, as_patch: bool) -> tuple[Bucket, dict[str, list[Shard]]]:
        if not as_patch:
            return self.buckets[index], self._shards
        assert self._patch, "compare has made one"
        return self._patch.bucket, self._patch.shards

    @torch.no_grad()
    def _assemble(self, bucket: Bucket, shards: dict[str, list[Shard]], *, on_all_ranks: bool) -> Tensor:
        """Each rank writes its shards among zeros. Summed as integers, that gives every bit, under any layout."""
        filled = self._buffer[: bucket.size].zero_()
        for name, weight in bucket.weights(filled).items():
            for shard in shards.get(name, ()):
                weight[shard.slices].copy_(shard.values())
        if on_all_ranks:
            dist.all_reduce(filled.view(torch.int32))
        else:
            dist.reduce(filled.view(torch.int32), dst=0)
        return filled


def merged_over_ranks(by_weight: dict[str, Value]) -> dict[str, Value]:
    """Joins what the ranks know of each weight. Under pipeline or expert parallelism, a rank knows only some."""
    by_rank: list[dict[str, Value]] = [{}] * dist.get_world_size()
    dist.all_gather_object(by_rank, by_weight)
    return {name: value for of_rank in by_rank for name, value in of_rank.items()}


def _write_safetensors(weights: dict[str, Tensor], file: Path) -> None:
    if not fs.on_disk(file):
        fs.replace(file, save(weights, {"format": "pt"}))
        return
    file.parent.mkdir(exist_ok=True)
    try:
        save_file(weights, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(errno.EIO, f"cannot write {file}: {error}") from None
    with suppress(PermissionError):  # A mounted object store has one mode for all files.
        file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors would keep it from everyone else.
