"""Weights and Adam's moments in `torch.distributed.checkpoint`'s format, under their names in the models' files.

Each rank writes and reads only its own pieces, and the files know nothing of the layout or the backend.
"""

import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Size, Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from nrl_api.storage.records import StoredFile
from nrl_api.storage.run_directory import Superseded
from nrl_trainer.backends.checkpoint_files import Checksums, FolderReader, FolderWriter
from nrl_trainer.backends.model_state import REFERENCE, ModelState
from nrl_trainer.backends.protocol import CheckpointContents, CommitFn, SaveResult
from nrl_trainer.devices import COLLECTIVE_TIMEOUT
from nrl_trainer.weights.host_buffer import storages_of
from nrl_trainer.weights.shards import Shard

_Pieces = dict[MetadataIndex, Shard]


class CheckpointWriter:
    """Saves in a thread. All ranks make one together, and begin each save together."""

    def __init__(self, trainee: ModelState) -> None:
        self._trainee = trainee
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        # Of its own, or its messages would cross with those of training.
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._writing: Future[SaveResult] | None = None

    def begin(self, folder: Path, contents: CheckpointContents, commit: CommitFn, *, copy: bool) -> None:
        """The first rank calls `commit` once all have written. Without `copy`, nothing may change until then."""
        started = time.monotonic()
        own: _Pieces = {}
        copy = copy or self._trainee.swaps_models
        for pieces in self._trainee.checkpoint_shards(contents):
            kept = [each for each in pieces if not each.is_replica]
            own |= _indexed(self._copies(kept) if copy else kept)
        if copy:
            self._trainee.offload_idle_state()
        self._writing = self._thread.submit(self._write, own, folder, commit, started)
        self._trainee.host_buffer.hold_for(self._writing)

    def _copies(self, pieces: list[Shard]) -> list[Shard]:
        """Within the host buffer. The reference needs none if it is on the host, as it never changes during a save."""
        buffer = self._trainee.host_buffer
        ready = [each for each in pieces if each.name.startswith(REFERENCE) and each.tensor.is_cpu]
        copied = [each for each in pieces if not (each.name.startswith(REFERENCE) and each.tensor.is_cpu)]
        buffer.store(storages_of(each.tensor for each in copied))
        return [*ready, *(replace(each, tensor=buffer.copy_of(each.tensor)) for each in copied)]

    def written(self, seconds: float) -> SaveResult | None:
        assert self._writing, "begin comes first"
        return self._writing.result() if wait([self._writing], seconds).done else None

    def _write(self, pieces: _Pieces, folder: Path, commit: CommitFn, started: float) -> SaveResult:
        writer = FolderWriter(folder)
        error = None
        try:
            state_dict_saver.save({}, storage_writer=writer, planner=_Saving(pieces), process_group=self._group)
        except CheckpointException as failure:  # On every rank, whichever had the error.
            error = _first(failure)
        pieces.clear()  # An exception's frames would keep the copy alive.
        reports: list[tuple[dict[str, StoredFile], Checksums]] = [({}, {})] * dist.get_world_size()
        dist.all_gather_object(reports, (writer.written, writer.checksums), self._group)
        if not error and dist.get_rank() == 0:
            try:
                writer.write_checksums({name: sums for _, of_rank in reports for name, sums in of_rank.items()})
                commit({name: file for of_rank, _ in reports for name, file in of_rank.items()} | writer.written)
            except (OSError, Superseded) as failure:
                error = failure
        return SaveResult.after(time.monotonic() - started, error)


@torch.no_grad()
def load(trainee: ModelState, folder: Path, contents: CheckpointContents) -> None:
    """After `Damaged`, which all ranks raise, the trainee holds a part of the checkpoint."""
    reader = FolderReader(folder)
    for pieces in trainee.checkpoint_shards(contents, adopt=True):
        try:
            state_dict_loader.load({}, storage_reader=reader, planner=_Loading(_indexed(pieces)))
        except CheckpointException as failure:  # It is no Exception, and would end the process.
            raise _first(failure) from None
    trainee.offload_idle_state()


def _first(failure: CheckpointException) -> BaseException:
    error: BaseException = next(iter(failure.failures.values()))[0]
    return error


def _indexed(pieces: Iterable[Shard]) -> _Pieces:
    return {MetadataIndex(each.name, each.offsets): each for each in pieces}


def _chunk(piece: Shard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(Size(piece.offsets), piece.tensor.shape)


class _Saving(DefaultSavePlanner):
    def __init__(self, pieces: _Pieces) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, piece in self._pieces.items():
            data = TensorWriteData(_chunk(piece), TensorProperties(piece.tensor.dtype), Size(piece.global_shape))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index].tensor


class _Loading(DefaultLoadPlanner):
    def __init__(self, pieces: _Pieces) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata
        items = []
        for index, piece in self._pieces.items():
            stored = self.metadata.state_dict_metadata.get(index.fqn)
            if not isinstance(stored, TensorStorageMetadata) or stored.size != piece.global_shape:
                raise ValueError(f"the checkpoint lacks {index.fqn} in the shape {list(piece.global_shape)}")
            items += create_read_items_for_chunk_list(index.fqn, stored, [_chunk(piece)])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index].tensor
