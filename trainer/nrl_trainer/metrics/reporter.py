"""Reports an attempt's progress to the log, to the monitors, and through the channel to the run's status."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import CheckpointsUpdate, EvaluationsUpdate, ProgressUpdate, StatusMessage, WarningRaised
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.protocol.progress import best_evaluation, evaluations_of, progress_of
from nrl_api.spec.recovery import Best
from nrl_api.status import (
    LARGE_LOGPROB_GAP,
    LARGE_REWARD_ERROR_SHARE,
    MAX_CHECKPOINTS,
    Checkpoint,
    IdleTime,
    Outcome,
    WarningType,
)
from nrl_api.storage import checkpoints
from nrl_api.storage.run_directory import Row, RunDirectory
from nrl_trainer.metrics.health import HealthChecker
from nrl_trainer.monitors.group import MonitorGroup

log = logging.getLogger(__name__)
_LOG_FORMATS = {
    "reward": "reward {:.3f}",
    "teacherKl": "teacher KL {:.4f}",
    "loss": "loss {:.4f}",
    "gradNorm": "gradient norm {:.3f}",
    "stepSeconds": "{:.1f} s",
    "mfu": "MFU {:.1%}",
}


class Reporter:
    """The one place where the driver reports steps, evaluations, checkpoints and warnings."""

    def __init__(self, job_config: TrainingJobConfig, channel: Channel, steps: int) -> None:
        self._channel = channel
        self._directory = RunDirectory(job_config.run_directory)
        self._total_steps = steps
        self._best_rule = job_config.spec.best_checkpoint
        self._evaluation_rule = Best.of_evaluations(job_config.spec.document())
        self._health = HealthChecker(job_config.spec, steps)
        self._warnings: dict[WarningType, str] = {}
        self._monitors = MonitorGroup(job_config, partial(self.warn, "MonitorDown"))
        self._last_progress: ProgressUpdate | None = None
        self._last_step: Row = {}
        self._last_evaluation: Row = {}

    def begin(self, step: int, rows: Sequence[Row], evaluations: Sequence[Row], trained_seconds: float) -> None:
        """Reports that the attempt goes on after `step`, with the metrics and evaluations up to there."""
        self._monitors.begin(step, rows, evaluations)
        self._send_evaluations(evaluations)
        self._last_evaluation = evaluations[-1] if evaluations else {}
        self._warn_of_health(rows)
        self._send_progress(step, rows, trained_seconds)

    def end(self, outcome: Outcome) -> None:
        """Publishes the metrics' files, and waits for the monitors to take the last metrics."""
        try:
            self._directory.publish_rows()
        except OSError as error:
            log.warning("Cannot copy the metrics into one object, so they stay in segments: %s", error)
        self._monitors.close(outcome)

    def set_total_steps(self, steps: int) -> None:
        """Takes a new estimate of the last step, for a run whose epochs decide its length."""
        self._total_steps = steps
        self._health = replace(self._health, total_steps=steps)

    def set_message(self, message: str) -> None:
        """Says what the attempt is doing, in the log and in the run's status."""
        log.info(message)
        self._channel.send(StatusMessage(message=message))

    def warn(self, warning_type: WarningType, message: str | None) -> None:
        """Raises a condition on the run, or without a message clears it."""
        if message:
            log.warning(message)
        message = message or ""
        if self._warnings.get(warning_type) != message:
            self._warnings[warning_type] = message
            self._channel.send(WarningRaised(concern=warning_type, message=message))

    def step(self, rows: Sequence[Row], trained_seconds: float, idle: IdleTime | None = None) -> None:
        """Reports a finished step. `rows` are the metrics of all steps, of which that is the last."""
        row = rows[-1]
        step = int(row["step"])
        shown = (template.format(row[name]) for name, template in _LOG_FORMATS.items() if name in row)
        log.info("Step %d/%d: %s", step, self._total_steps, ", ".join(shown))
        self._monitors.log(step, _without_step(row))
        self._warn_of_logprob_gap(row.get("logprobGap", 0))
        if skipped := row.get("skippedUpdates"):
            log.warning("Step %d skipped %d of its updates, whose gradient was not finite", step, skipped)
        self._warn_of_health(rows)
        self._last_step = row
        self._warn_of_reward_errors()
        self._send_progress(step, rows, trained_seconds, idle)

    def evaluating(self, step: int) -> None:
        self.set_message(f"Evaluating step {step}")

    def evaluation(self, step: int, evaluations: Sequence[Row]) -> None:
        """Reports a finished evaluation, which is the last of `evaluations`."""
        values = _without_step(evaluations[-1])
        log.info("Evaluation of step %d: %s", step, ", ".join(f"{name} {value:.4g}" for name, value in values.items()))
        self._monitors.log(step, values)
        self._send_evaluations(evaluations)
        self._last_evaluation = evaluations[-1]
        self._warn_of_reward_errors()
        if self._last_progress:  # So that the message is of training again.
            self._channel.send(self._last_progress)

    def checkpoints(self) -> None:
        """Reports the newest complete checkpoints, and always the best one among them."""
        complete = self._directory.checkpoints.complete()
        best = checkpoints.best(complete, self._best_rule)
        shown = complete[:MAX_CHECKPOINTS]
        if best and best not in shown:
            shown[-1] = best
        entries = [
            Checkpoint(
                step=stored.step,
                path=str(stored.folder),
                best=stored is best or None,
                trained_seconds=round(stored.manifest.trained_seconds),
            )
            for stored in shown
        ]
        self._channel.send(CheckpointsUpdate(checkpoints=entries))

    def _warn_of_logprob_gap(self, gap: float) -> None:
        message = (
            f"The engine's log-probs differ from the trainer's by {gap:.2f} on average, so the gradient is biased; "
            "lower rollout.maxStaleness or the learning rate, or try model.dtype: float32"
        )
        self.warn("LogprobGapHigh", message if gap > LARGE_LOGPROB_GAP else None)

    def _warn_of_health(self, rows: Sequence[Row]) -> None:
        self.warn("LearningSignalMissing", self._health.missing_signal(rows))
        self.warn("Collapsed", self._health.collapse(rows))

    def _warn_of_reward_errors(self) -> None:
        """Warns if many rewards failed in the last step or in the last evaluation."""
        shares = {
            name: share
            for name, share in (self._last_step | self._last_evaluation).items()
            if name.rpartition("/")[2] == "rewardErrorShare" and share > LARGE_REWARD_ERROR_SHARE
        }
        message = ""
        if shares:
            listing = ", ".join(f"{name} is {share:.0%}" for name, share in shares.items())
            message = (
                f"Many completions could not be scored: {listing}. Training leaves them out, and an evaluation counts "
                "them as wrong; mend the reward or the workflow, whose errors are in the log"
            )
        if message != self._warnings.get("RewardErrorsHigh"):
            self.warn("RewardErrorsHigh", message)

    def _send_evaluations(self, evaluations: Sequence[Row]) -> None:
        best = best_evaluation(evaluations, self._evaluation_rule)
        self._channel.send(EvaluationsUpdate(evaluations=evaluations_of(evaluations), best=best))

    def _send_progress(
        self, step: int, rows: Sequence[Row], trained_seconds: float, idle: IdleTime | None = None
    ) -> None:
        progress = progress_of(step, self._total_steps or None, rows, trained_seconds)
        self._last_progress = ProgressUpdate(progress=progress.model_copy(update={"idle": idle}))
        self._channel.send(self._last_progress)


def _without_step(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "step"}
