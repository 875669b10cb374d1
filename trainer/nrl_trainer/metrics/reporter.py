"""Tells the log, the run directory and the watcher what happens."""

import logging
from collections.abc import Sequence
from functools import partial

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import CheckpointsUpdate, EvaluationsUpdate, ProgressUpdate, StatusMessage, WarningRaised
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.protocol.progress import evaluations_of, progress_of
from nrl_api.status import (
    LARGE_LOGPROB_GAP,
    LARGE_REWARD_ERROR_SHARE,
    MAX_CHECKPOINTS,
    Checkpoint,
    Outcome,
    WarningType,
)
from nrl_api.storage import checkpoints
from nrl_api.storage.run_directory import Row, RunDirectory
from nrl_trainer.metrics.health import HealthChecker
from nrl_trainer.monitors.group import MonitorGroup

log = logging.getLogger(__name__)
_LOGGED = {
    "reward": "reward {:.3f}",
    "loss": "loss {:.4f}",
    "gradNorm": "gradient norm {:.3f}",
    "stepSeconds": "{:.1f} s",
    "mfu": "MFU {:.1%}",
}


class Reporter:
    def __init__(self, assignment: TrainingJobConfig, channel: Channel, steps: int) -> None:
        self._channel = channel
        self._directory = RunDirectory(assignment.run_directory)
        self._total_steps = steps
        self._best = assignment.spec.best_checkpoint
        self._health = HealthChecker(assignment.spec, steps)
        self._concerns: dict[WarningType, str] = {}
        self._monitors = MonitorGroup(assignment, partial(self.warn, "MonitorDown"))
        self._advanced: ProgressUpdate | None = None
        self._last_step: Row = {}
        self._last_evaluation: Row = {}

    def begin(self, step: int, rows: Sequence[Row], evaluations: Sequence[Row], trained_seconds: float) -> None:
        self._monitors.begin(step, rows, evaluations)
        self._channel.send(EvaluationsUpdate(evaluations=evaluations_of(evaluations)))
        self._last_evaluation = evaluations[-1] if evaluations else {}
        self._warn_of_health(rows)
        self._position(step, rows, trained_seconds)

    def end(self, outcome: Outcome) -> None:
        try:
            self._directory.publish_rows()
        except OSError as error:
            log.warning("Cannot copy the metrics into one object, so they stay in segments: %s", error)
        self._monitors.close(outcome)

    def set_message(self, message: str) -> None:
        log.info(message)
        self._channel.send(StatusMessage(message=message))

    def warn(self, concern: WarningType, message: str | None) -> None:
        """Raises a condition on the run, or without a message clears it."""
        if message:
            log.warning(message)
        if self._concerns.get(concern) != (message or ""):
            self._concerns[concern] = message or ""
            self._channel.send(WarningRaised(concern=concern, message=message or ""))

    def step(self, rows: Sequence[Row], trained_seconds: float) -> None:
        """Of the last of `rows`."""
        row = rows[-1]
        step = int(rows[-1]["step"])
        gap = rows[-1].get("logprobGap", 0)
        shown = (form.format(row[name]) for name, form in _LOGGED.items() if name in row)
        log.info("Step %d/%d: %s", step, self._total_steps, ", ".join(shown))
        self._monitors.log(step, _values(row))
        biased = (
            f"The engine's log-probs differ from the trainer's by {gap:.2f} on average, so the gradient is biased; "
            "lower rollout.maxStaleness or the learning rate, or try model.dtype: float32"
        )
        self.warn("LogprobGapHigh", biased if gap > LARGE_LOGPROB_GAP else None)
        if skipped := row.get("skippedUpdates"):
            log.warning("Step %d skipped %d of its updates, whose gradient was not finite", step, skipped)
        self._warn_of_health(rows)
        self._last_step = row
        self._warn_of_reward_errors()
        self._position(step, rows, trained_seconds)

    def evaluating(self, step: int) -> None:
        self.set_message(f"Evaluating step {step}")

    def evaluation(self, step: int, evaluations: Sequence[Row]) -> None:
        """Of the last of `evaluations`."""
        values = _values(evaluations[-1])
        log.info("Evaluation of step %d: %s", step, ", ".join(f"{name} {value:.4g}" for name, value in values.items()))
        self._monitors.log(step, values)
        self._channel.send(EvaluationsUpdate(evaluations=evaluations_of(evaluations)))
        self._last_evaluation = evaluations[-1]
        self._warn_of_reward_errors()
        if self._advanced:  # So that the message is of training again.
            self._channel.send(self._advanced)

    def checkpoints(self) -> None:
        whole = self._directory.checkpoints.complete()
        best = checkpoints.best(whole, self._best)
        shown = whole[:MAX_CHECKPOINTS]
        if best and best not in shown:
            shown[-1] = best
        listed = [
            Checkpoint(
                step=each.step,
                path=str(each.folder),
                best=each is best or None,
                trained_seconds=round(each.manifest.trained_seconds),
            )
            for each in shown
        ]
        self._channel.send(CheckpointsUpdate(checkpoints=listed))

    def _warn_of_health(self, rows: Sequence[Row]) -> None:
        self.warn("LearningSignalMissing", self._health.missing_signal(rows))
        self.warn("Collapsed", self._health.collapse(rows))

    def _warn_of_reward_errors(self) -> None:
        """An evaluation's errors count until the next evaluation."""
        shares = {
            name: share
            for name, share in (self._last_step | self._last_evaluation).items()
            if name.rpartition("/")[2] == "rewardErrorShare" and share > LARGE_REWARD_ERROR_SHARE
        }
        message = ""
        if shares:
            figures = ", ".join(f"{name} is {share:.0%}" for name, share in shares.items())
            message = (
                f"Many completions could not be scored: {figures}. Training leaves them out, and an evaluation counts "
                "them as wrong; mend the reward or the workflow, whose errors are in the log"
            )
        if message != self._concerns.get("RewardErrorsHigh"):
            self.warn("RewardErrorsHigh", message)

    def _position(self, step: int, rows: Sequence[Row], trained_seconds: float) -> None:
        self._advanced = ProgressUpdate(progress=progress_of(step, self._total_steps or None, rows, trained_seconds))
        self._channel.send(self._advanced)


def _values(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "step"}
