"""When checkpoints are written, and what the user hears of them.

A save that fails is a warning, and is tried again. A run that has no checkpoint at all does not go on like that for
long, since all that it trains would be lost.
"""

import logging
import time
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
from nrl_trainer.driver.state import TrainState
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.metrics.writer import MetricsWriter

log = logging.getLogger(__name__)
_FIRST_SAVE_TRIES = 3


@dataclass(frozen=True)
class _Save:
    step: int
    micro_batch_seconds: float


@dataclass
class Checkpointer:
    rules: Checkpoints
    attempt: int
    directory: RunDirectory
    journal: MetricsWriter
    policy: TrainGroup
    report: Reporter
    channel: Channel
    saved_step: int | None  # None while only another run has the state that this one began with.
    error: str | None = None  # Of the last save.

    def __post_init__(self) -> None:
        self._under_way: _Save | None = None
        self._began_at = time.monotonic()
        self._request: tuple[str, int] | None = None  # With the step that will answer it.
        self._answered: str | None = None
        self._failures = 0  # In a row.
        self._failing_since = 0.0
        self._may_pass = False  # Whether the last failure was an outage or a full disk.

    @property
    def has_only_failed(self) -> bool:
        """Whether the run has tried to save, and has no checkpoint of its own."""
        return bool(self._failures) and not self.saved_step

    def is_due(self, step: int) -> bool:
        old = time.monotonic() - self._began_at >= 60 * self.rules.every_minutes and not self._under_way
        return step % self.rules.every_steps == 0 or old or (self.has_only_failed and not self._under_way)

    def give_up_if_hopeless(self, patience_seconds: float) -> None:
        """Ends a run whose saves have all failed. Only an outage or a full disk gets `patience_seconds` to pass."""
        if not self.has_only_failed or self._failures < _FIRST_SAVE_TRIES:
            return
        if not self._may_pass or time.monotonic() - self._failing_since > patience_seconds:
            raise RetryableError(
                f"all {self._failures} saves have failed, so the run ends before it loses more: {self.error}; "
                "mend the storage, and launch the run again",
                Cause.STORAGE,
            )

    def holds(self, step: int) -> bool:
        """Whether a checkpoint of `step` is whole, or is being written."""
        return step == self.saved_step or bool(self._under_way and self._under_way.step == step)

    def is_asked_for(self, step: int) -> bool:
        """Takes up a user's request. True if that calls for a save of `step`."""
        request = self.channel.save_request
        if self._request or not request or request == self._answered:
            return False
        self._request = request, step
        if step == self.saved_step:
            self._answer(step, None if step else "no step has finished yet")
        return self._request is not None

    def save(self, manifest: CheckpointManifest, micro_batch_seconds: float, *, wait: bool = False) -> None:
        """One at a time. Without `wait`, it returns once the ranks have made their copies."""
        if not self._under_way or self._under_way.step != manifest.step:
            self.settle(wait=True)
            if manifest.step != self.saved_step:
                self._begin(manifest, micro_batch_seconds, copy=self.rules.background and not wait)
        self.settle(wait=wait or not self.rules.background)

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """To a checkpoint that a stop or a request had saved before its step's evaluation ended."""
        self.settle(wait=bool(self._under_way and self._under_way.step == step))
        if self.saved_step == step:
            with suppress(OSError):  # It then only cannot be the best.
                if isinstance(stored := checkpoints.read(self.directory.checkpoints.folder(step)), StoredCheckpoint):
                    stored.add_metrics(metrics)
                    self.report.checkpoints()

    def settle(self, *, wait: bool = False, deadline: float | None = None) -> None:
        """Reports the save under way, if it has ended."""
        if (save := self._under_way) and (written := self.policy.written(wait=wait, deadline=deadline)):
            self._under_way = None
            self._conclude(save, written)

    def _begin(self, manifest: CheckpointManifest, micro_batch_seconds: float, *, copy: bool) -> None:
        self._began_at = time.monotonic()
        save = _Save(manifest.step, micro_batch_seconds)
        try:
            self.journal.flush()  # A checkpoint without its steps' metrics would leave a gap.
            self.directory.require_not_superseded(self.attempt)
            draft = self.directory.checkpoints.begin(manifest.step, self.attempt)
        except OSError as error:
            self._conclude(save, SaveResult.after(0, error))
            return
        commit = partial(_commit, self.directory, self.attempt, self.rules, draft, manifest)
        self.policy.save(draft, TrainState.of(manifest).contents, commit, copy=copy)
        self._under_way = save

    def _conclude(self, save: _Save, written: SaveResult) -> None:
        self.error = written.error
        self._failures = self._failures + 1 if written.error else 0
        if self._failures == 1:
            self._failing_since = time.monotonic()
        if written.error:
            self._may_pass = written.may_pass
            self.report.warn("SaveFailed", one_line(f"Could not save step {save.step}: {written.error}", 500))
            with suppress(OSError):
                self.directory.require_not_superseded(self.attempt)
                self.directory.checkpoints.clear_unfinished()
        else:
            self.saved_step = save.step
            log.info("Saved the checkpoint of step %d in %.1f s", save.step, written.seconds)
            self.report.warn("SaveFailed", None)
            self.report.warn("GracePeriodShort", self._grace_warning(written.seconds, save.micro_batch_seconds))
            with suppress(OSError):  # The next save lists them again.
                self.report.checkpoints()
        if self._request and save.step >= self._request[1]:
            self._answer(save.step, written.error)

    def _grace_warning(self, save_seconds: float, micro_batch_seconds: float) -> str | None:
        """At worst an eviction finds one save under way, and must wait for it before the next."""
        grace = self.rules.grace_period_seconds
        if save_seconds + micro_batch_seconds <= grace / 2:
            return None
        return (
            f"A micro-batch takes {micro_batch_seconds:.0f} s and saving {save_seconds:.0f} s, so an evicted pod may "
            f"be gone before the save ends; raise spec.checkpoints.gracePeriodSeconds from {grace}"
        )

    def _answer(self, step: int, error: str | None) -> None:
        assert self._request
        self._answered = self._request[0]
        self._request = None
        error = one_line(error, 500) if error else None
        self.channel.send(SaveAnswered(answer=SaveAnswer(request=self._answered, step=step, error=error)))


def _commit(
    directory: RunDirectory,
    attempt: int,
    rules: Checkpoints,
    draft: Path,
    manifest: CheckpointManifest,
    files: dict[str, StoredFile],
) -> None:
    """Runs on the first rank as soon as all have written, so that it waits for nothing that the loop does."""
    directory.require_not_superseded(attempt)
    directory.checkpoints.commit(draft, manifest.model_copy(update={"files": files}))
    try:
        directory.checkpoints.prune(rules)
    except OSError as error:  # The next save prunes again.
        log.warning("Could not remove an old checkpoint: %s", error)
