"""The reference model, against which the KL penalty and DPO measure the policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from nrl_trainer.backends.protocol import Backend
from nrl_trainer.weights.host_buffer import HostBuffer, allocate_on_host, storages_of
from nrl_trainer.weights.shards import Shard


class ReferenceModel:
    """A frozen copy of the policy's shards. They take the policy's place for a pass, so no second model is built."""

    def __init__(self, policy: Backend, host_buffer: HostBuffer, *, on_host: bool) -> None:
        """Copies the policy: with `on_host` into pinned memory, and otherwise on its device."""
        self._policy = policy
        self._host_buffer = host_buffer
        self._on_host = on_host
        policy_shards = policy.shards()
        copies = _empty_like(_tensors(policy_shards), on_host=on_host)
        self.shards = [replace(shard, tensor=copy) for shard, copy in zip(policy_shards, copies, strict=True)]
        self.copy_from_policy()

    def copy_from_policy(self) -> None:
        self.prepare_for_write()
        _copy(_tensors(self._policy.shards()), _tensors(self.shards))
        if self._on_host:
            torch.cuda.current_stream().synchronize()

    def prepare_for_write(self) -> None:
        """Waits for a checkpoint's writer, which may still read the shards. Call it before writing to them."""
        self._host_buffer.wait_for_reader()
        self._host_buffer.invalidate(storages_of(_tensors(self.shards)))

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Gives the policy's backend the reference's weights. Its own are kept meanwhile where the reference is.

        After an error they are back in the shards, but `sync_model_params` is not called: that takes all ranks, and the
        others may not have failed.
        """
        policy_tensors = _tensors(self._policy.shards())
        if self._on_host:
            self._host_buffer.store(storages_of(policy_tensors))
            backups = [self._host_buffer.copy_of(tensor) for tensor in policy_tensors]
        else:
            backups = [tensor.clone() for tensor in policy_tensors]
        _copy(_tensors(self.shards), policy_tensors)
        self._policy.sync_model_params()
        try:
            yield
        finally:
            _copy(backups, policy_tensors)
        self._policy.sync_model_params()


def _tensors(shards: list[Shard]) -> list[Tensor]:
    return [shard.tensor for shard in shards]


def _empty_like(tensors: list[Tensor], *, on_host: bool) -> list[Tensor]:
    if not on_host:
        return [torch.empty_like(tensor) for tensor in tensors]
    regions = allocate_on_host([tensor.nbytes for tensor in tensors], pinned=True)
    return [region.view(tensor.dtype).view(tensor.shape) for region, tensor in zip(regions, tensors, strict=True)]


@torch.no_grad()
def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source, non_blocking=True)
