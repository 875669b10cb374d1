"""Checkpoints on real ranks: what a load checks, and that PyTorch alone can read one."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from nrl_api.storage.checkpoints import CHECKSUMS, CheckpointDamaged
from nrl_trainer.backends.protocol import CheckpointContents
from tests.support.common import flip_a_bit
from tests.support.trainer.batches import groups, samples

CONTENTS = CheckpointContents(updates=1)


@pytest.mark.parametrize(("backend", "layout"), [("fsdp", {}), ("megatron", {"tensor": 2})])
def test_after_a_damaged_checkpoint_the_ranks_begin_as_if_it_had_not_been_there(
    world, model, tmp_path, backend, layout
):
    trainer = world.trainer(model("llama"), 2, backend, layout)
    trainer.learn(samples(groups()))
    after_one_update = trainer.whole()
    trainer.save(tmp_path, CONTENTS)
    flip_a_bit(tmp_path)
    with pytest.raises(CheckpointDamaged, match=r"__1_\d+\.distcp"):
        trainer.train_group.load(tmp_path, CONTENTS)
    trainer.train_group.reset()
    trainer.learn(samples(groups()))
    torch.testing.assert_close(trainer.whole(), after_one_update, rtol=0, atol=0)


def test_pytorch_reads_it_and_it_loads_without_the_checksums_of_tensors(world, model, tmp_path):
    trainer = world.trainer(model("llama"), 2)
    trainer.learn(samples(groups()))
    saved = trainer.whole()
    trainer.save(tmp_path / "step-1", CONTENTS)
    dcp_to_torch_save(tmp_path / "step-1", tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt")
    torch.testing.assert_close({name: state[f"weight/{name}"] for name in saved}, saved, rtol=0, atol=0)

    (tmp_path / "step-1" / CHECKSUMS).unlink()
    trainer.train_group.reset()
    trainer.train_group.load(tmp_path / "step-1", CONTENTS)
    torch.testing.assert_close(trainer.whole(), saved, rtol=0, atol=0)
