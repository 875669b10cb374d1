"""Chooses a checkpoint, and keeps a live run from pruning it while it is read."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_trainer.resuming.trained_run import TrainedRun


@contextmanager
def held_checkpoint(run_directory: str, which: str) -> Iterator[tuple[TrainedRun, StoredCheckpoint]]:
    run = TrainedRun.at(run_directory, "--checkpoint")
    holder = secrets.token_hex(8)
    try:
        yield run, run.hold_checkpoint(which, holder)
    finally:
        run.directory.checkpoints.release(holder)
