"""Scores a step's episodes. A reward that fails is an error, never a reward of zero."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

from nrl_api.causes import RetryableError
from nrl_api.errors import UserError, one_line
from nrl_api.spec.rewards import Reward
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.experience import Episode, Group
from nrl_trainer.rewards.auxiliary import AuxiliaryModelInfo
from nrl_trainer.rewards.protocol import (
    AuxiliaryTransports,
    RewardFailure,
    RewardInput,
    RewardOutcome,
    Score,
    TrainerState,
)
from nrl_trainer.rewards.results import MAX_MAGNITUDE, SCORE
from nrl_trainer.rewards.reward_set import JobOutcomes, RewardSet, ScoringJob, reward_list_field
from nrl_trainer.samples import derive_seed

log = logging.getLogger(__name__)
_TOLERATED_SHARE = 0.5
Marks = list[tuple[Reward, RewardOutcome]]  # Of one episode.


class Scorer:
    def __init__(
        self,
        spec: TrainingSpec,
        panel: RewardSet,
        fingerprint: str = "",
        files: Mapping[str, AuxiliaryModelInfo] | None = None,
    ) -> None:
        """`files` are the auxiliary models', by name."""
        self._spec = spec
        self.panel = panel
        self.fingerprint = fingerprint
        self.files = files or {}
        self._grade: Callable[[Sequence[ScoringJob]], list[JobOutcomes]]
        self.serve_here({})

    def serve_here(self, models: AuxiliaryTransports) -> None:
        self._grade = lambda jobs: [self.panel.grade(job, models) for job in jobs]

    def serve_elsewhere(self, grade: Callable[[Sequence[ScoringJob]], list[JobOutcomes]]) -> None:
        self._grade = grade

    def score(self, groups: Sequence[Group], *, at_least: int, seed: int, state: TrainerState) -> list[Group]:
        """Leaves out each episode that a reward failed on or that none applied to. Fails if that is most of them."""
        wanted = {at: group for at, group in enumerate(groups) if len(group.episodes) >= max(at_least, 1)}
        marks = self.marks(wanted, seed, state)
        scored = []
        for at, group in wanted.items():
            episodes = [episode for episode in map(with_reward, group.episodes, marks[at]) if episode]
            if len(episodes) >= max(at_least, 1):
                scored.append(replace(group, episodes=episodes))
        rows = [(group.prompt.where, each) for at, group in wanted.items() for each in marks[at]]
        _report(rows, sum(len(group.episodes) for group in scored))
        if not scored:
            raise RetryableError(f"errors have left no prompt with {at_least} replies to compare; the log has them")
        return scored

    def marks(self, groups: dict[int, Group], seed: int, state: TrainerState) -> dict[int, list[Marks]]:
        """What each reward made of each episode, for groups by their places in the batch."""
        lists = self._spec.reward_lists
        by_set = dict[str, list[RewardInput]]()
        for at, group in groups.items():
            by_set.setdefault(group.prompt.field, []).extend(self._entries(at, group, seed, state))
        jobs = [ScoringJob(reward_list_field(self._spec, field), entries) for field, entries in by_set.items()]
        jobs = [job for job in jobs if job.field in lists]
        marks = dict[int, list[Marks]]()
        for job, grades in zip(jobs, self._grade(jobs), strict=True):
            for entry, outcomes in zip(job.entries, zip(*grades, strict=True), strict=True):
                marks.setdefault(entry.group, []).append(list(map(_bounded, lists[job.field], outcomes)))
        return {at: marks.get(at) or [[] for _ in group.episodes] for at, group in groups.items()}

    def _entries(self, at: int, group: Group, seed: int, state: TrainerState) -> Iterator[RewardInput]:
        prompt = group.prompt
        data_set = self._spec.data.sets.get(prompt.field)  # A run that learns from a buffer names none.
        for place, episode in enumerate(group.episodes):
            tokens: list[int] = []
            for reply in (sample.completion for sample in episode.samples):
                tokens += reply.tokens if reply.loss_mask is None else compress(reply.tokens, reply.loss_mask)
            yield RewardInput(
                group=at,
                seed=derive_seed(seed, at, place),
                source=data_set.path if data_set else "",
                prompt=prompt.content,
                columns=prompt.columns,
                text=episode.text,
                messages=episode.messages,
                tokens=tokens,
                truncated=episode.truncated,
                starts_in_thinking=episode.starts_in_thinking,
                trainer_state=state,
            )


def _bounded(reward: Reward, outcome: RewardOutcome) -> tuple[Reward, RewardOutcome]:
    """A score that is too large to compute with is a failure of the reward, as an infinite one is."""
    if isinstance(outcome, Score) and abs(outcome.value) * max(1, abs(reward.weight)) > MAX_MAGNITUDE:
        problem = f"it returned {outcome.value:g}, which with the weight {reward.weight:g} is past ±{MAX_MAGNITUDE:g}"
        return reward, RewardFailure.of(ValueError(f"{problem}; scale it down"))
    return reward, outcome


def with_reward(episode: Episode, marks: Marks) -> Episode | None:
    """None if a reward failed on it, or if none applies."""
    scores = [(reward, outcome) for reward, outcome in marks if isinstance(outcome, Score)]
    if any(isinstance(outcome, RewardFailure) for _, outcome in marks) or (not scores and episode.reward is None):
        return None
    parts = dict(episode.parts)
    if marks and episode.reward is not None:
        parts[SCORE] = episode.reward  # The workflow's own, which the sum would hide.
    for reward, score in scores:
        parts |= {reward.curve: score.value} | {f"{reward.curve}.{key}": each for key, each in score.extras.items()}
    total = (episode.reward or 0.0) + sum(reward.weight * score.value for reward, score in scores)
    extra = {column: value for _, score in scores for column, value in score.logged.items()}
    return replace(episode, reward=total, parts=parts, extra=extra)


def _report(rows: list[tuple[str, Marks]], kept: int) -> None:
    failed: dict[str, list[tuple[str, RewardFailure]]] = {}
    for where, marks in rows:
        for reward, outcome in marks:
            if isinstance(outcome, RewardFailure):
                failed.setdefault(reward.curve, []).append((where, outcome))
    too_few = kept < (1 - _TOLERATED_SHARE) * len(rows)
    for curve, failures in sorted(failed.items(), key=lambda item: -len(item[1])):
        (where, first) = failures[0]
        summary = f"the reward {curve} failed on {len(failures)} of {len(rows)} replies"
        if too_few:
            raise RetryableError(one_line(f"{summary}: {first.summary}")) from first.error
        log.warning("This step goes on although %s; the first is to %s", summary, where, exc_info=first.error)
    if too_few:
        raise UserError(f"only {kept} of {len(rows)} replies can be compared; all rewards gave None for the others")
