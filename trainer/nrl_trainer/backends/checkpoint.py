"""Weights and Adam's moments in `torch.distributed.checkpoint`'s format, under their names in the model's files.

Each rank writes and reads only its own pieces, and the files know nothing of the layout or the backend.
"""

from pathlib import Path

import torch
from torch import Size, Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from nrl_trainer.backends import adam
from nrl_trainer.backends.protocol import Backend
from nrl_trainer.weights.pieces import Piece

_Pieces = dict[MetadataIndex, Piece]


def save(backend: Backend, folder: Path) -> None:
    own = {index: piece for index, piece in _pieces(backend).items() if not piece.duplicate}
    state_dict_saver.save({}, checkpoint_id=folder, planner=_Saving(own))


@torch.no_grad()
def load(backend: Backend, folder: Path, step: int) -> None:
    state_dict_loader.load({}, checkpoint_id=folder, planner=_Loading(_pieces(backend)))
    backend.adopt_weights()
    for optimizer in backend.optimizers:
        adam.set_steps(optimizer, step)


def _pieces(backend: Backend) -> _Pieces:
    for optimizer in backend.optimizers:
        adam.allocate(optimizer)
    parts = ("weight", *adam.MOMENTS)
    return {MetadataIndex(f"{part}/{each.name}", each.corner): each for part in parts for each in backend.pieces(part)}


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(Size(piece.corner), piece.tensor.shape)


class _Saving(DefaultSavePlanner):
    def __init__(self, pieces: _Pieces) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, piece in self._pieces.items():
            data = TensorWriteData(_chunk(piece), TensorProperties(piece.tensor.dtype), Size(piece.whole))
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
            if not isinstance(stored, TensorStorageMetadata) or stored.size != piece.whole:
                raise ValueError(f"the checkpoint lacks {index.fqn} in the shape {list(piece.whole)}")
            items += create_read_items_for_chunk_list(index.fqn, stored, [_chunk(piece)])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index].tensor
