"""Tells the log, the run directory and the watcher what happens."""

import logging
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from nrl_api.channel import Channel
from nrl_api.events import Advanced, Doing, Saved
from nrl_api.run_directory import RunDirectory
from nrl_api.status import LARGE_LOGPROB_GAP, Progress, large_gap_warning
from nrl_trainer.backends.protocol import Update
from nrl_trainer.rewards.scoring import Group, Scored

log = logging.getLogger(__name__)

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


class Report:
    def __init__(self, channel: Channel, directory: RunDirectory, total_steps: int) -> None:
        self._channel, self._directory, self._total_steps = channel, directory, total_steps
        self._recent_seconds: deque[float] = deque(maxlen=10)

    def doing(self, message: str) -> None:
        log.info(message)
        self._channel.send(Doing(message=message))

    def position(self, step: int) -> None:
        """Says where training stands before its first step."""
        history = self._directory.metrics()
        self._recent_seconds.extend(row["stepSeconds"] for row in history)
        self._advance(step, {name: value for name, value in (history or [{}])[-1].items() if name != "step"})

    def step(self, result: StepResult) -> None:
        metrics = result.metrics()
        samples = (
            {"prompt": item.group.prompt.content, "completion": text, "reward": reward}
            | {"answer": item.group.prompt.columns.get("answer")}
            for item in result.scored[:2]
            for text, reward in zip(item.group.texts[:_SAMPLES_KEPT], item.rewards, strict=False)
        )
        self._directory.add_step(result.step, metrics, samples)
        log.info(
            "Step %d/%d: reward %.3f, loss %.4f, gradient norm %.3f, %.1f s",
            *(result.step, self._total_steps),
            *(metrics[name] for name in ("reward", "loss", "gradNorm", "stepSeconds")),
        )
        if result.update.losses.logprob_gap > LARGE_LOGPROB_GAP:
            log.warning(large_gap_warning(result.update.losses.logprob_gap))
        self._recent_seconds.append(metrics["stepSeconds"])
        self._advance(result.step, metrics)

    def checkpoints(self) -> None:
        self._channel.send(Saved(checkpoints=self._directory.checkpoints()))

    def _advance(self, step: int, metrics: dict[str, float]) -> None:
        pace = statistics.fmean(self._recent_seconds) if self._recent_seconds else None
        progress = Progress(
            step=step,
            total_steps=self._total_steps,
            metrics={name: float(f"{value:.4g}") for name, value in metrics.items()},
            seconds_left=None if pace is None else round(pace * (self._total_steps - step)),
        )
        self._channel.send(Advanced(progress=progress))
