"""When a run whose saves fail gives up. The train workers are a stand-in, whose saves end as the test says."""

import errno
from unittest import mock

import pytest

from nrl_api.causes import RetryableError
from nrl_api.spec.recovery import Checkpoints
from nrl_api.storage.records import CheckpointManifest
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.backends.protocol import SaveResult
from nrl_trainer.checkpointing.checkpointer import Checkpointer

DENIED = PermissionError("Access Denied")
FULL = OSError(errno.ENOSPC, "No space left on device")


def train(tmp_path, outcomes, patience_seconds=1800):
    """Returns the steps that were saved, and the step at which the run gave up, if it did."""
    train_group = mock.Mock(**{"save_result.side_effect": [SaveResult.after(1, error) for error in outcomes]})
    settings = Checkpoints(everySteps=10, background=False)
    checkpointer = Checkpointer(
        settings, 1, RunDirectory(tmp_path), mock.Mock(), train_group, mock.Mock(), mock.Mock(), saved_step=0
    )
    tried = []
    for step in range(1, 100):
        if checkpointer.is_due(step) and len(tried) < len(outcomes):
            checkpointer.save(CheckpointManifest(step=step, cursor=0), 0)
            tried.append(step)
        try:
            checkpointer.give_up_if_hopeless(patience_seconds)
        except RetryableError:
            return tried, step
    return tried, None


@pytest.mark.parametrize(
    ("outcomes", "patience_seconds", "tried", "gave_up_at"),
    [
        ([DENIED] * 5, 1800, [10, 11, 12], 12),
        ([DENIED, DENIED, None, None], 1800, [10, 11, 12, 20], None),
        ([FULL] * 5, 1800, [10, 11, 12, 13, 14], None),
        ([ConnectionError("away")] * 4, 1800, [10, 11, 12, 13], None),
        ([FULL] * 5, 0, [10, 11, 12], 12),
        ([None, *[DENIED] * 4], 0, [10, 20, 30, 40, 50], None),
    ],
)
def test_only_a_run_without_any_checkpoint_gives_up(tmp_path, outcomes, patience_seconds, tried, gave_up_at):
    assert train(tmp_path, outcomes, patience_seconds) == (tried, gave_up_at)
