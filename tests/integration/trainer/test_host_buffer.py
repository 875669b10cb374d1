"""The host's copy of a rank's state."""

import threading
from concurrent.futures import Future

import pytest
import torch

from nrl_trainer.weights.host_buffer import HostBuffer, storages_of
from nrl_trainer.weights.offloading import CpuOffloader
from tests.support.trainer.world import GPUS

pytestmark = pytest.mark.parity
DEVICE = torch.device("cuda" if GPUS else "cpu")


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return [torch.randn(7, 5, device=DEVICE), torch.randn(3000, device=DEVICE).bfloat16()]


def test_any_view_has_its_counterpart_in_the_buffer(tensors):
    buffer = HostBuffer()
    buffer.store(storages_of(tensors))
    for view in (tensors[0].T[1:, 2:5], tensors[1][100::7]):
        assert buffer.copy_of(view).equal(view.cpu())
        assert buffer.copy_of(view).is_cpu


def test_offloading_uses_the_same_memory_in_each_step(tensors):
    buffer = HostBuffer()
    addresses = set()
    offloader = CpuOffloader(buffer)
    storages = storages_of(tensors)
    for step in range(3):
        tensors[0].fill_(step)
        buffer.invalidate(storages)
        offloader.offload(storages)
        assert [storage.nbytes() for storage in storages] == [0, 0]
        offloader.restore(storages)
        assert (tensors[0] == step).all()
        addresses.add(buffer.copy_of(tensors[0]).data_ptr())
    assert len(addresses) == 1
    assert buffer.nbytes == sum(tensor.nbytes for tensor in tensors)


def test_new_contents_wait_for_a_checkpoints_writer_but_unchanged_ones_do_not(tensors):
    buffer = HostBuffer()
    storages = storages_of(tensors)
    writer = Future()
    buffer.store(storages)
    buffer.hold_for(writer)
    buffer.store(storages)

    saved = tensors[0].to("cpu", copy=True)
    tensors[0].zero_()
    buffer.invalidate(storages)
    storing = threading.Thread(target=buffer.store, args=[storages])
    storing.start()
    storing.join(0.3)
    assert buffer.copy_of(tensors[0]).equal(saved)
    writer.set_result(None)
    storing.join()
    assert not buffer.copy_of(tensors[0]).any()
