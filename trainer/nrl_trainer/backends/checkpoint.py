"""Saves and loads weights and Adam's moments in `torch.distributed.checkpoint`'s format, under Hugging Face's names.

Each rank writes and reads only its own shards, and the files know nothing of the layout or the backend. A save goes:

    main thread     copies the shards to the host, if training is to go on meanwhile
    writer thread   writes this rank's files ──> gathers all ranks' checksums ──> on rank 0, commits the checkpoint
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
from nrl_trainer.backends.model_state import REFERENCE_PREFIX, ModelState
from nrl_trainer.backends.protocol import CheckpointContents, CommitFn, SaveResult
from nrl_trainer.devices import COLLECTIVE_TIMEOUT
from nrl_trainer.weights.host_buffer import storages_of
from nrl_trainer.weights.shards import Shard

_IndexedShards = dict[MetadataIndex, Shard]


class CheckpointWriter:
    """Saves checkpoints from a thread. All ranks make one together, and begin each save together."""

    def __init__(self, model_state: ModelState) -> None:
        self._model_state = model_state
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        # The thread has a group of its own, or its messages would cross with those of training.
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._writing: Future[SaveResult] | None = None

    def begin(self, folder: Path, contents: CheckpointContents, commit: CommitFn, *, copy: bool) -> None:
        """Starts a save. Rank 0 calls `commit` once all have written. Without `copy`, nothing may change until then."""
        started = time.monotonic()
        copy = copy or self._model_state.swaps_models
        to_write: _IndexedShards = {}
        for shards in self._model_state.checkpoint_shards(contents):
            owned = [shard for shard in shards if not shard.is_replica]
            to_write |= _indexed(self._copy_to_host(owned) if copy else owned)
        if copy:
            self._model_state.offload_idle_state()
        self._writing = self._thread.submit(self._write, to_write, folder, commit, started)
        self._model_state.host_buffer.hold_for(self._writing)

    def written(self, seconds: float) -> SaveResult | None:
        """How the last save ended, or None if it does not end within `seconds`."""
        assert self._writing, "begin comes first"
        return self._writing.result() if wait([self._writing], seconds).done else None

    def _copy_to_host(self, shards: list[Shard]) -> list[Shard]:
        """Returns the shards as copies within the host buffer."""

        def needs_copy(shard: Shard) -> bool:
            # The reference never changes during a save.
            return not (shard.name.startswith(REFERENCE_PREFIX) and shard.tensor.is_cpu)

        host_buffer = self._model_state.host_buffer
        to_copy = [shard for shard in shards if needs_copy(shard)]
        host_buffer.store(storages_of(shard.tensor for shard in to_copy))
        copies = [replace(shard, tensor=host_buffer.copy_of(shard.tensor)) for shard in to_copy]
        return [shard for shard in shards if not needs_copy(shard)] + copies

    def _write(self, shards: _IndexedShards, folder: Path, commit: CommitFn, started: float) -> SaveResult:
        """Runs in the writer's thread."""
        writer = FolderWriter(folder)
        error = None
        try:
            state_dict_saver.save(
                {}, storage_writer=writer, planner=_ShardSavePlanner(shards), process_group=self._group
            )
        except CheckpointException as failure:  # It comes on every rank, whichever had the error.
            error = _first_error(failure)
        shards.clear()  # An exception's frames would keep the copy alive.

        reports: list[tuple[dict[str, StoredFile], Checksums]] = [({}, {})] * dist.get_world_size()
        dist.all_gather_object(reports, (writer.written, writer.checksums), self._group)
        if not error and dist.get_rank() == 0:
            files: dict[str, StoredFile] = {}
            checksums: Checksums = {}
            for rank_files, rank_checksums in reports:
                files |= rank_files
                checksums |= rank_checksums
            try:
                writer.write_checksums(checksums)
                commit(files | writer.written)
            except (OSError, Superseded) as failure:
                error = failure
        return SaveResult.after(time.monotonic() - started, error)


@torch.no_grad()
def load(model_state: ModelState, folder: Path, contents: CheckpointContents) -> None:
    """Loads a checkpoint. After `CheckpointDamaged`, which all ranks raise, the models hold a part of it."""
    reader = FolderReader(folder)
    for shards in model_state.checkpoint_shards(contents, for_loading=True):
        try:
            state_dict_loader.load({}, storage_reader=reader, planner=_ShardLoadPlanner(_indexed(shards)))
        except CheckpointException as failure:  # It is no Exception, and would end the process.
            raise _first_error(failure) from None
    model_state.offload_idle_state()


def _first_error(failure: CheckpointException) -> BaseException:
    """The error of the first rank that had one."""
    error: BaseException = next(iter(failure.failures.values()))[0]
    return error


def _indexed(shards: Iterable[Shard]) -> _IndexedShards:
    return {MetadataIndex(shard.name, shard.offsets): shard for shard in shards}


def _chunk(shard: Shard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(Size(shard.offsets), shard.tensor.shape)


class _ShardSavePlanner(DefaultSavePlanner):
    """Has the library write our shards in place of a state dict."""

    def __init__(self, shards: _IndexedShards) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = shards

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, shard in self._shards.items():
            data = TensorWriteData(_chunk(shard), TensorProperties(shard.tensor.dtype), Size(shard.global_shape))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._shards[index].tensor


class _ShardLoadPlanner(DefaultLoadPlanner):
    """Has the library fill our shards, from whichever stored chunks overlap them."""

    def __init__(self, shards: _IndexedShards) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = shards

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata
        items = []
        for index, shard in self._shards.items():
            stored = self.metadata.state_dict_metadata.get(index.fqn)
            if not isinstance(stored, TensorStorageMetadata) or stored.size != shard.global_shape:
                raise ValueError(f"the checkpoint lacks {index.fqn} in the shape {list(shard.global_shape)}")
            items += create_read_items_for_chunk_list(index.fqn, stored, [_chunk(shard)])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._shards[index].tensor
