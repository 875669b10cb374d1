"""When checkpoints are written, and what the user hears of them.

A save that fails is a warning, and is tried again. A run that has no checkpoint at all does not go on like that for
long, since all that it trains would be lost.
"""

import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import one_line
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import SaveAnswered
from nrl_api.spec.recovery import Checkpoints
from nrl_api.status import SaveAnswer
from nrl_api.storage import checkpoints
from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_api.storage.records import CheckpointManifest, StoredFile
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.backends.protocol import SaveResult
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.metrics.writer import MetricsWriter

log = logging.getLogger(__name__)
_FIRST_SAVE_TRIES = 3


@dataclass(frozen=True)
class _Save:
    step: int
    micro_batch_seconds: float


@dataclass(frozen=True)
class _UserRequest:
    """A request of `kubectl nrl checkpoint`."""

    id: str
    step: int  # A save of this step, or of a later one, answers it.


@dataclass
class Checkpointer:
    """Saves checkpoints on the train workers, one at a time and in the background."""

    settings: Checkpoints
    attempt: int
    directory: RunDirectory
    metrics_writer: MetricsWriter
    train_group: TrainGroup
    reporter: Reporter
    channel: Channel
    saved_step: int | None  # None while only another run has the state that this one began with.
    error: str | None = None  # Why the last save failed, if it did.

    def __post_init__(self) -> None:
        self._under_way: _Save | None = None
        self._last_began_at = time.monotonic()
        self._metrics_to_add: dict[int, dict[str, float]] = {}  # By the step of each checkpoint.
        self._open_request: _UserRequest | None = None
        self._answered_request_id: str | None = None
        self._failures_in_a_row = 0
        self._failing_since = 0.0
        self._failure_may_pass = False  # Whether the last failure was an outage or a full disk.

    @property
    def has_only_failed(self) -> bool:
        """Whether the run has tried to save, and has no checkpoint of its own."""
        return bool(self._failures_in_a_row) and not self.saved_step

    def is_due(self, step: int) -> bool:
        if step % self.settings.every_steps == 0:
            return True
        is_overdue = time.monotonic() - self._last_began_at >= 60 * self.settings.every_minutes
        return (is_overdue or self.has_only_failed) and not self._under_way

    def is_requested(self, step: int) -> bool:
        """Takes up a user's new request, and returns whether it calls for a save of `step`."""
        request_id = self.channel.save_request
        if self._open_request or not request_id or request_id == self._answered_request_id:
            return False
        self._open_request = _UserRequest(request_id, step)
        if step == self.saved_step:
            self._answer_request(step, None if step else "no step has finished yet")
            return False
        return True

    def covers(self, step: int) -> bool:
        """Whether a checkpoint of `step` is complete, or is being written."""
        return step == self.saved_step or self._is_saving(step)

    def save(
        self,
        manifest: CheckpointManifest,
        micro_batch_seconds: float,
        *,
        wait: bool = False,
        spared_steps: Collection[int] = (),
    ) -> None:
        """Saves the manifest's step. Without `wait`, it returns once the workers have copied their tensors.

        The checkpoints of `spared_steps` are not pruned.
        """
        in_background = self.settings.background and not wait
        if not self._is_saving(manifest.step):
            self.wait()
            if manifest.step != self.saved_step:
                self._begin(manifest, micro_batch_seconds, spared_steps, copy=in_background)
        self._check_save(wait=not in_background)

    def poll(self) -> None:
        """Reports the save under way, if it has ended."""
        self._check_save(wait=False)

    def wait(self, deadline: float | None = None) -> None:
        """Waits for the save under way, if there is one, and reports it."""
        self._check_save(wait=True, deadline=deadline)

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Adds an evaluation's results to the step's checkpoint, if one was saved before they were known."""
        self._check_save(wait=self._is_saving(step))
        if self.saved_step is not None and self.saved_step >= step:
            self._metrics_to_add[step] = metrics
            self._store_added_metrics()

    def give_up_if_hopeless(self, patience_seconds: float) -> None:
        """Ends a run whose saves have all failed. Only an outage or a full disk gets `patience_seconds` to pass."""
        if not self.has_only_failed or self._failures_in_a_row < _FIRST_SAVE_TRIES:
            return
        if not self._failure_may_pass or time.monotonic() - self._failing_since > patience_seconds:
            raise RetryableError(
                f"all {self._failures_in_a_row} saves have failed, so the run ends before it loses more: {self.error}; "
                "mend the storage, and resume the run",
                Cause.STORAGE,
            )

    def _store_added_metrics(self) -> None:
        """Writes what `add_metrics` was given into the manifests. The next save tries again what fails."""
        for step, metrics in list(self._metrics_to_add.items()):
            try:
                stored = checkpoints.read(self.directory.checkpoints.folder(step))
                if isinstance(stored, StoredCheckpoint) and metrics.keys() - stored.manifest.metrics.keys():
                    stored.add_metrics(metrics)
                    self.reporter.checkpoints()
            except OSError as error:
                log.warning("Cannot add its evaluation to the checkpoint of step %d yet: %s", step, error)
            else:
                del self._metrics_to_add[step]

    def _is_saving(self, step: int) -> bool:
        return self._under_way is not None and self._under_way.step == step

    def _begin(
        self, manifest: CheckpointManifest, micro_batch_seconds: float, spared_steps: Collection[int], *, copy: bool
    ) -> None:
        self._last_began_at = time.monotonic()
        save = _Save(manifest.step, micro_batch_seconds)
        try:
            self.metrics_writer.flush()  # A checkpoint without its steps' metrics would leave a gap.
            self.directory.require_not_superseded(self.attempt)
            folder = self.directory.checkpoints.begin(manifest.step, self.attempt)
        except OSError as error:
            self._on_save_end(save, SaveResult.after(0, error))
            return
        self._store_added_metrics()
        spared_steps = {*spared_steps, *self._metrics_to_add}
        commit = partial(
            _commit_checkpoint, self.directory, self.attempt, self.settings, spared_steps, folder, manifest
        )
        self.train_group.begin_save(folder, TrainState.from_manifest(manifest).contents, commit, copy=copy)
        self._under_way = save

    def _check_save(self, *, wait: bool, deadline: float | None = None) -> None:
        save = self._under_way
        if save and (result := self.train_group.save_result(wait=wait, deadline=deadline)):
            self._under_way = None
            self._on_save_end(save, result)

    def _on_save_end(self, save: _Save, result: SaveResult) -> None:
        self.error = result.error
        if result.error:
            self._on_failure(save, result)
        else:
            self._on_success(save, result)
        if self._open_request and save.step >= self._open_request.step:
            self._answer_request(save.step, result.error)

    def _on_failure(self, save: _Save, result: SaveResult) -> None:
        if not self._failures_in_a_row:
            self._failing_since = time.monotonic()
        self._failures_in_a_row += 1
        self._failure_may_pass = result.may_pass
        self.reporter.warn("SaveFailed", one_line(f"Could not save step {save.step}: {result.error}", 500))
        with suppress(OSError):
            self.directory.require_not_superseded(self.attempt)
            self.directory.checkpoints.clear_unfinished()

    def _on_success(self, save: _Save, result: SaveResult) -> None:
        self._failures_in_a_row = 0
        self.saved_step = save.step
        log.info("Saved the checkpoint of step %d in %.1f s", save.step, result.seconds)
        self.reporter.warn("SaveFailed", None)
        self.reporter.warn("GracePeriodShort", self._grace_warning(result.seconds, save.micro_batch_seconds))
        with suppress(OSError):  # The next save lists them again.
            self.reporter.checkpoints()

    def _grace_warning(self, save_seconds: float, micro_batch_seconds: float) -> str | None:
        """Returns a warning unless two saves fit in the grace period, since an eviction may find one under way."""
        grace_seconds = self.settings.grace_period_seconds
        if save_seconds + micro_batch_seconds <= grace_seconds / 2:
            return None
        return (
            f"A micro-batch takes {micro_batch_seconds:.0f} s and saving {save_seconds:.0f} s, so an evicted pod may "
            f"be gone before the save ends; raise spec.checkpoints.gracePeriodSeconds from {grace_seconds}"
        )

    def _answer_request(self, step: int, error: str | None) -> None:
        assert self._open_request
        request_id = self._open_request.id
        self._answered_request_id = request_id
        self._open_request = None
        error = one_line(error, 500) if error else None
        self.channel.send(SaveAnswered(answer=SaveAnswer(request=request_id, step=step, error=error)))


def _commit_checkpoint(
    directory: RunDirectory,
    attempt: int,
    settings: Checkpoints,
    spared_steps: Collection[int],
    folder: Path,
    manifest: CheckpointManifest,
    files: dict[str, StoredFile],
) -> None:
    """Makes the written files a complete checkpoint, and prunes older ones.

    It runs on the first train worker as soon as all have written, so that it waits for nothing that the loop does.
    """
    directory.require_not_superseded(attempt)
    directory.checkpoints.commit(folder, manifest.model_copy(update={"files": files}))
    try:
        directory.checkpoints.prune(settings, spared_steps)
    except OSError as error:  # The next save prunes again.
        log.warning("Could not remove an old checkpoint: %s", error)
