"""The reference model. It is only numbers, which take the policy's place for a pass, so no second model is built."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from nrl_trainer.backends.protocol import Backend
from nrl_trainer.weights.host_buffer import HostBuffer, allocate, storages_of
from nrl_trainer.weights.shards import Shard


class ReferenceModel:
    def __init__(self, policy: Backend, buffer: HostBuffer, *, on_host: bool) -> None:
        """It begins as the policy. With `on_host` it waits in pinned memory, and otherwise beside the policy."""
        self._policy = policy
        self._buffer = buffer
        self._on_host = on_host
        own = policy.shards()
        if on_host:
            places = allocate([piece.tensor.nbytes for piece in own], pinned=True)
            tensors = [
                place.view(piece.tensor.dtype).view(piece.tensor.shape)
                for place, piece in zip(places, own, strict=True)
            ]
        else:
            tensors = [torch.empty_like(piece.tensor) for piece in own]
        self.shards = [replace(piece, tensor=tensor) for piece, tensor in zip(own, tensors, strict=True)]
        self.take_the_policys_weights()

    def take_the_policys_weights(self) -> None:
        self.note_change()
        _copy(_tensors(self._policy.shards()), _tensors(self.shards))
        if self._on_host:
            torch.cuda.current_stream().synchronize()

    def note_change(self) -> None:
        """Call before writing to the pieces, which a checkpoint's writer may still be reading."""
        self._buffer.wait_for_reader()
        self._buffer.invalidate(storages_of(_tensors(self.shards)))

    @contextmanager
    def in_the_policys_place(self) -> Iterator[None]:
        """The policy's own weights wait meanwhile where the reference does.

        After an error they are back, but not adopted: that takes all ranks, and the others may not have failed.
        """
        live = _tensors(self._policy.shards())
        if self._on_host:
            self._buffer.store(storages_of(live))
            waiting = [self._buffer.copy_of(tensor) for tensor in live]
        else:
            waiting = [tensor.clone() for tensor in live]
        _copy(_tensors(self.shards), live)
        self._policy.sync_model_params()
        try:
            yield
        finally:
            _copy(waiting, live)
        self._policy.sync_model_params()


def _tensors(pieces: list[Shard]) -> list[Tensor]:
    return [piece.tensor for piece in pieces]


@torch.no_grad()
def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source, non_blocking=True)
