"""Tells the log, the run directory and the watcher what happens."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from nrl_api import checkpoints
from nrl_api.base import Json
from nrl_api.channel import Channel
from nrl_api.events import Advanced, Doing, Saved, Warned
from nrl_api.progress import progress_of
from nrl_api.run_directory import Row, RunDirectory
from nrl_api.spec import TrainingSpec
from nrl_api.status import LARGE_LOGPROB_GAP, MAX_CHECKPOINTS, Checkpoint, Concern
from nrl_trainer.backends.protocol import Update
from nrl_trainer.rewards.scoring import Group, Scored

log = logging.getLogger(__name__)

METRICS = (
    *("loss", "reward", "rewardStd", "rewardErrors", "gradNorm", "logprobGap", "staleness", "cappedShare"),
    *("replyTokens", "cutOffShare", *(f"{part}Seconds" for part in ("step", "sync", "generate", "score", "learn"))),
)
_SAMPLES_KEPT = 4


@dataclass(frozen=True)
class StepResult:
    step: int
    groups: Sequence[Group]
    scored: Sequence[Scored]
    update: Update
    seconds: dict[str, float]

    def metrics(self) -> dict[str, float]:
        replies = [reply for item in self.scored for reply in item.group.replies]
        return {
            "loss": self.update.losses.loss,
            "reward": statistics.fmean(reward for item in self.scored for reward in item.rewards),
            "rewardStd": statistics.fmean(statistics.stdev(item.rewards) for item in self.scored),
            "rewardErrors": sum(len(group.replies) for group in self.groups) - len(replies),
            "gradNorm": self.update.grad_norm,
            "logprobGap": self.update.losses.logprob_gap,
            "staleness": self.step - 1 - min(reply.weight_version for reply in replies),
            "cappedShare": self.update.losses.capped_share,
            "replyTokens": statistics.fmean(len(reply.tokens) for reply in replies),
            "cutOffShare": statistics.fmean(reply.cut_off for reply in replies),
            "stepSeconds": sum(self.seconds.values()),
        } | {f"{phase}Seconds": seconds for phase, seconds in self.seconds.items()}

    def samples(self) -> list[Json]:
        return [
            {"prompt": item.group.prompt.content, "completion": text, "reward": reward}
            | {"answer": item.group.prompt.columns.get("answer")}
            for item in self.scored[:2]
            for text, reward in zip(item.group.texts[:_SAMPLES_KEPT], item.rewards, strict=False)
        ]


class Report:
    def __init__(self, channel: Channel, directory: RunDirectory, spec: TrainingSpec) -> None:
        self._channel, self._directory = channel, directory
        self._total_steps, self._best = spec.training.steps, spec.checkpoints.best
        self._concerns: dict[Concern, str] = {}

    def doing(self, message: str) -> None:
        log.info(message)
        self._channel.send(Doing(message=message))

    def warn(self, concern: Concern, message: str | None) -> None:
        """Raises a condition on the run, or without a message clears it."""
        if message:
            log.warning(message)
        if self._concerns.get(concern) != (message or ""):
            self._concerns[concern] = message or ""
            self._channel.send(Warned(concern=concern, message=message or ""))

    def step(self, rows: Sequence[Row], trained_seconds: float) -> None:
        """Of the last of `rows`."""
        step, gap = int(rows[-1]["step"]), rows[-1]["logprobGap"]
        log.info(
            "Step %d/%d: reward %.3f, loss %.4f, gradient norm %.3f, %.1f s",
            *(step, self._total_steps),
            *(rows[-1][name] for name in ("reward", "loss", "gradNorm", "stepSeconds")),
        )
        biased = (
            f"The engine's log-probs differ from the trainer's by {gap:.2f} on average, so the gradient is biased; "
            "lower rollout.maxStaleness or the learning rate, or try model.dtype: float32"
        )
        self.warn("LogprobGapHigh", biased if gap > LARGE_LOGPROB_GAP else None)
        self.position(step, rows, trained_seconds)

    def position(self, step: int, rows: Sequence[Row], trained_seconds: float) -> None:
        self._channel.send(Advanced(progress=progress_of(step, self._total_steps, rows, trained_seconds)))

    def checkpoints(self) -> None:
        whole = self._directory.checkpoints.whole()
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
        self._channel.send(Saved(checkpoints=listed))
