"""The files of a checkpoint in `torch.distributed.checkpoint`'s format, on a disk or in an object store.

A data file holds tensors one after another, each as `torch.save` writes it. Every file has a SHA-256 in the manifest,
and every tensor a CRC-32 in `checksums.json`, so that a rank can check just what it loads while it reads it.
"""

import hashlib
import io
import json
import pickle
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.filesystem import (
    CURRENT_DCP_VERSION,
    FileSystemReader,
    FileSystemWriter,
    _StorageInfo,
)
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem, SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from nrl_api.storage import fs
from nrl_api.storage.checkpoints import CHECKSUMS, METADATA, CheckpointDamaged
from nrl_api.storage.records import StoredFile

FILE_BYTES = 2**30
_REQUEST_BYTES = 2**26  # Small tensors that lie next to each other are fetched together, up to this size.

Checksums = dict[str, dict[str, int]]  # By the file's name and the tensor's offset in it, as JSON has them.
_Span = tuple[int, int]  # A tensor's offset and length.


class FolderWriter(FileSystemWriter):
    """Writes a rank's tensors straight to their final names, since not every storage can rename."""

    def __init__(self, folder: Path) -> None:
        super().__init__(".")
        self._folder = folder
        self.written: dict[str, StoredFile] = {}
        self.checksums: Checksums = {}

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        fs.make_folder(self._folder)
        return plan

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        for number, items in enumerate(_split_into_files(plan.items)):
            name = f"{plan.storage_data.prefix}{number}.distcp"
            checksums = self.checksums[name] = {}
            with self._writing(name) as stream:
                for item in items:
                    offset = stream.tell()
                    stream.crc = 0
                    torch.save(_compact_on_host(planner.resolve_data(item)), stream)  # type: ignore[arg-type]
                    length = stream.tell() - offset
                    checksums[str(offset)] = stream.crc
                    results.append(WriteResult(item.index, length, _StorageInfo(name, offset, length)))
        return _completed_future(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.version = CURRENT_DCP_VERSION
        metadata.storage_data = {
            result.index: result.storage_data for rank_results in results for result in rank_results
        }
        metadata.storage_meta = self.storage_meta()
        with self._writing(METADATA) as stream:
            stream.write(pickle.dumps(metadata))

    def write_checksums(self, checksums: Checksums) -> None:
        """Writes `checksums.json`, given the checksums of all ranks."""
        with self._writing(CHECKSUMS) as stream:
            stream.write(json.dumps(checksums).encode())

    @contextmanager
    def _writing(self, name: str) -> Iterator["_HashingStream"]:
        with fs.writing(self._folder / name) as stream:
            hashing = _HashingStream(stream)
            try:
                yield hashing
            finally:
                if hashing.error:  # `torch.save` hides it behind one of its own.
                    raise hashing.error
        self.written[name] = StoredFile(size=hashing.tell(), sha256=hashing.sha256.hexdigest())


class FolderReader(FileSystemReader):
    """Fetches each tensor that a rank needs once, by its range. Raises `CheckpointDamaged` if its checksum is wrong."""

    def __init__(self, folder: Path) -> None:
        super().__init__(".")
        self._folder = folder

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        requests: dict[str, dict[_Span, list[ReadItem]]] = defaultdict(lambda: defaultdict(list))
        for request in plan.items:
            location = self.storage_data[request.storage_index]
            requests[location.relative_path][location.offset, location.length].append(request)
        for name, by_span in requests.items():
            for spans in _adjacent_runs(sorted(by_span)):
                for span, stored in self._fetch(name, spans).items():
                    for request in by_span[span]:
                        _fill(request, stored, planner)
        return _completed_future(None)

    def _fetch(self, name: str, spans: list[_Span]) -> dict[_Span, Tensor]:
        """Reads adjacent tensors with one request, and checks each."""
        start = spans[0][0]
        end = _end(spans[-1])
        fetched = fs.read_range(self._folder / name, start, end - start)
        tensors = {}
        for offset, length in spans:
            data = fetched[offset - start : offset - start + length]
            if self._checksums is not None and zlib.crc32(data) != self._checksums[name][str(offset)]:
                raise CheckpointDamaged(name)
            tensors[offset, length] = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        return tensors

    @cached_property
    def _metadata(self) -> Metadata:
        metadata: Metadata = pickle.loads(fs.read(self._folder / METADATA))
        return metadata

    @cached_property
    def _checksums(self) -> Checksums | None:
        """The tensors' checksums. A checkpoint without them has had its whole files checked before the load."""
        try:
            checksums: Checksums = json.loads(fs.read(self._folder / CHECKSUMS))
        except FileNotFoundError:
            return None
        return checksums


class _HashingStream(io.RawIOBase):
    """Passes writes on, and keeps the file's SHA-256 and a CRC-32 that its user resets for each tensor."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._size = 0
        self.sha256 = hashlib.sha256()
        self.crc = 0
        self.error: Exception | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        if self.error:
            raise self.error
        try:
            self._stream.write(data)
        except Exception as error:
            self.error = error
            raise
        self.sha256.update(data)
        self.crc = zlib.crc32(data, self.crc)
        size = memoryview(data).nbytes
        self._size += size
        return size


def _split_into_files(items: list[WriteItem]) -> list[list[WriteItem]]:
    """Groups the tensors into files of about `FILE_BYTES`."""
    files: list[list[WriteItem]] = []
    free_bytes = 0
    for item in items:
        if free_bytes <= 0:
            files.append([])
            free_bytes = FILE_BYTES
        files[-1].append(item)
        if item.tensor_data:
            free_bytes -= torch.float32.itemsize * item.tensor_data.chunk.sizes.numel()
    return files


def _compact_on_host(tensor: Tensor) -> Tensor:
    """The tensor on the host, in a storage of its own size. `torch.save` would write all of a view's storage."""
    tensor = tensor.detach().cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _adjacent_runs(spans: list[_Span]) -> list[list[_Span]]:
    """Groups sorted spans into runs without a gap, each small enough for one request or else of one span."""
    runs: list[list[_Span]] = []
    for offset, length in spans:
        is_adjacent = runs and _end(runs[-1][-1]) == offset
        if is_adjacent and offset + length - runs[-1][0][0] <= _REQUEST_BYTES:
            runs[-1].append((offset, length))
        else:
            runs.append([(offset, length)])
    return runs


def _end(span: _Span) -> int:
    offset, length = span
    return offset + length


def _fill(request: ReadItem, stored: Tensor, planner: LoadPlanner) -> None:
    """Copies the requested slice of a stored chunk into its shard."""
    for axis, (start, length) in enumerate(zip(request.storage_offsets, request.lengths, strict=True)):
        stored = stored.narrow(axis, start, length)
    planner.resolve_tensor(request).detach().copy_(stored)


def _completed_future(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
