"""Scores a step's episodes. A reward that fails is an error, never a reward of zero."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nrl_api.causes import RetryableError
from nrl_api.errors import UserError, one_line
from nrl_api.spec.rewards import Reward
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer import arrays
from nrl_trainer.experience import Episode, Group
from nrl_trainer.rewards.auxiliary import AuxiliaryModelInfo
from nrl_trainer.rewards.protocol import (
    AuxiliaryTransports,
    RewardFailure,
    RewardInput,
    RewardOutcome,
    Score,
    TrlTrainerState,
)
from nrl_trainer.rewards.results import MAX_MAGNITUDE, SCORE
from nrl_trainer.rewards.reward_set import JobResult, RewardSet, ScoringJob, reward_list_field
from nrl_trainer.samples import derive_seed
from nrl_trainer.sandboxes.protocol import SandboxPool

log = logging.getLogger(__name__)
_MAX_DROPPED_SHARE = 0.5  # Of a step's episodes. Past it, the attempt fails.

EpisodeScores = list[tuple[Reward, RewardOutcome]]  # What each reward made of one episode.
JobRunner = Callable[[Sequence[ScoringJob]], list[JobResult]]


class Scorer:
    """Gives each episode the weighted sum of its rewards, which run in this process or in the reward pods."""

    def __init__(
        self,
        spec: TrainingSpec,
        reward_set: RewardSet,
        fingerprint: str = "",
        auxiliary_info: Mapping[str, AuxiliaryModelInfo] | None = None,
    ) -> None:
        self._spec = spec
        self.reward_set = reward_set
        self.fingerprint = fingerprint  # Of the user's reward code and the auxiliary models' commits.
        self.auxiliary_info = auxiliary_info or {}  # By the name of each model.
        self._replays = 0
        self._run_jobs: JobRunner
        self.run_in_process({})

    def run_in_process(self, models: AuxiliaryTransports, sandboxes: SandboxPool | None = None) -> None:
        """Makes the rewards run in this process from now on, with these auxiliary models and sandboxes."""
        self._run_jobs = lambda jobs: [self.reward_set.run(job, models, sandboxes) for job in jobs]

    def run_remotely(self, run_jobs: JobRunner) -> None:
        """Hands all scoring to `run_jobs` from now on."""
        self._run_jobs = run_jobs

    def take_replays(self) -> int:
        """Returns how often a completion was scored again since the last call, for a lost sandbox or service."""
        replays = self._replays
        self._replays = 0
        return replays

    def score(self, groups: Sequence[Group], *, at_least: int, seed: int, state: TrlTrainerState) -> list[Group]:
        """Returns the groups with their rewards.

        An episode that a reward failed on, or that none applied to, is dropped, and so is a group that is left with
        fewer than `at_least` episodes. It raises if that is most of the episodes.
        """
        by_index = dict(enumerate(groups))
        scores = self.scores_of_large_groups(by_index, at_least, seed, state)
        scored_groups = self.with_rewards(by_index, scores, at_least)
        require_few_failures(by_index, scores, scored_groups, at_least)
        return scored_groups

    def scores_of_large_groups(
        self, groups: dict[int, Group], at_least: int, seed: int, state: TrlTrainerState
    ) -> dict[int, list[EpisodeScores]]:
        """Returns `scores` for the groups that have at least so many episodes."""
        large_enough = {index: group for index, group in groups.items() if len(group.episodes) >= max(at_least, 1)}
        return self.scores(large_enough, seed, state)

    def with_rewards(
        self, groups: dict[int, Group], scores: dict[int, list[EpisodeScores]], at_least: int
    ) -> list[Group]:
        """Returns the groups that keep at least so many episodes with a reward, and only those episodes."""
        min_group_size = max(at_least, 1)
        scored_groups = []
        for index, group in groups.items():
            if index not in scores:
                continue
            unscored = self._with_default_rewards(group)
            episodes = [episode for episode in map(with_reward, unscored, scores[index]) if episode]
            if len(episodes) >= min_group_size:
                scored_groups.append(replace(group, episodes=episodes))
        return scored_groups

    def scores(self, groups: dict[int, Group], seed: int, state: TrlTrainerState) -> dict[int, list[EpisodeScores]]:
        """Returns what each reward made of each episode. Groups go by their indices in the batch, here and there."""
        reward_lists = self._spec.reward_lists
        jobs = self._jobs(groups, seed, state)
        scores: dict[int, list[EpisodeScores]] = {}
        for job, result in zip(jobs, self._run_jobs(jobs), strict=True):
            self._replays += result.replays
            outcomes_by_input = zip(*result.outcomes, strict=True)
            for reward_input, outcomes in zip(job.inputs, outcomes_by_input, strict=True):
                episode_scores = list(map(_fail_if_too_large, reward_lists[job.list_field], outcomes))
                scores.setdefault(reward_input.group, []).append(episode_scores)
        # A group that only its workflow scores is in no job.
        return {index: scores.get(index) or [[] for _ in group.episodes] for index, group in groups.items()}

    def _with_default_rewards(self, group: Group) -> list[Episode]:
        """Returns the group's episodes. If only a teacher judges their data set, each has a reward of 0."""
        field = group.prompt.field
        has_rewards = reward_list_field(self._spec, field) in self._spec.reward_lists
        if has_rewards or self._spec.algorithm.name != "distill" or not self._spec.teacher_of(field):
            return group.episodes
        return [replace(episode, reward=episode.reward or 0.0) for episode in group.episodes]

    def _jobs(self, groups: dict[int, Group], seed: int, state: TrlTrainerState) -> list[ScoringJob]:
        """Returns a job for each data set that has rewards."""
        inputs_by_set: dict[str, list[RewardInput]] = {}
        for index, group in groups.items():
            inputs_by_set.setdefault(group.prompt.field, []).extend(self._reward_inputs(index, group, seed, state))
        jobs = [ScoringJob(reward_list_field(self._spec, field), inputs) for field, inputs in inputs_by_set.items()]
        return [job for job in jobs if job.list_field in self._spec.reward_lists]

    def _reward_inputs(
        self, group_index: int, group: Group, seed: int, state: TrlTrainerState
    ) -> Iterator[RewardInput]:
        prompt = group.prompt
        data_set = self._spec.data.sets.get(prompt.field)  # A run that learns from a buffer names none.
        has_workflow = self._spec.workflow_field(prompt.field) is not None
        token_limit = self._spec.data.max_tokens if has_workflow else self._spec.rollout.max_new_tokens
        for episode_index, episode in enumerate(group.episodes):
            yield RewardInput(
                group=group_index,
                seed=derive_seed(seed, group_index, episode_index),
                source=data_set.path if data_set else "",
                prompt=prompt.content,
                columns=prompt.columns,
                text=episode.text,
                messages=episode.messages,
                tokens=_generated_tokens(episode),
                token_limit=token_limit,
                truncated=episode.truncated,
                starts_in_thinking=episode.starts_in_thinking,
                trainer_state=state,
            )


def require_few_failures(
    groups: dict[int, Group], scores: dict[int, list[EpisodeScores]], scored_groups: list[Group], at_least: int
) -> None:
    """Logs the rewards that failed on a batch, and raises if its `scored_groups` lack most of its episodes."""
    scores_by_row = [
        (group.prompt.where, episode_scores)
        for index, group in groups.items()
        for episode_scores in scores.get(index, ())
    ]
    _report_failures(scores_by_row, num_kept=sum(len(group.episodes) for group in scored_groups))
    if not scored_groups:
        raise RetryableError(f"errors have left no prompt with {at_least} completions to compare; the log has them")


def with_reward(episode: Episode, episode_scores: EpisodeScores) -> Episode | None:
    """Returns the episode with its total reward and its parts, or None if a reward failed on it or none applies."""
    if any(isinstance(outcome, RewardFailure) for _, outcome in episode_scores):
        return None
    applied = [(reward, outcome) for reward, outcome in episode_scores if isinstance(outcome, Score)]
    if not applied and episode.reward is None:
        return None
    parts = dict(episode.parts)
    if episode_scores and episode.reward is not None:
        parts[SCORE] = episode.reward  # The workflow's own, which the sum would hide.
    extra: dict[str, Any] = {}
    for reward, score in applied:
        parts[reward.curve] = score.value
        parts |= {f"{reward.curve}.{name}": value for name, value in score.metrics.items()}
        extra |= score.logged
    total = (episode.reward or 0.0) + sum(reward.weight * score.value for reward, score in applied)
    return replace(episode, reward=total, parts=parts, extra=extra)


def _generated_tokens(episode: Episode) -> Sequence[int]:
    return arrays.join_ints(sample.completion.learned_tokens for sample in episode.samples)


def _fail_if_too_large(reward: Reward, outcome: RewardOutcome) -> tuple[Reward, RewardOutcome]:
    """Turns a score that is too large to compute with into a failure of the reward, as an infinite one is."""
    if isinstance(outcome, Score) and abs(outcome.value) * max(1, abs(reward.weight)) > MAX_MAGNITUDE:
        problem = f"it returned {outcome.value:g}, which with the weight {reward.weight:g} is past ±{MAX_MAGNITUDE:g}"
        return reward, RewardFailure.of(ValueError(f"{problem}; scale it down"))
    return reward, outcome


def _report_failures(scores_by_row: list[tuple[str, EpisodeScores]], num_kept: int) -> None:
    """Logs each reward that failed, or raises if too few episodes were kept. Each episode comes with its row's name."""
    failures_by_label: dict[str, list[tuple[str, RewardFailure]]] = {}
    for row, episode_scores in scores_by_row:
        for reward, outcome in episode_scores:
            if isinstance(outcome, RewardFailure):
                failures_by_label.setdefault(reward.curve, []).append((row, outcome))
    total = len(scores_by_row)
    too_few = num_kept < (1 - _MAX_DROPPED_SHARE) * total
    most_failures_first = sorted(failures_by_label.items(), key=lambda item: -len(item[1]))
    for label, failures in most_failures_first:
        row, first = failures[0]
        summary = f"the reward {label} failed on {len(failures)} of {total} completions"
        if too_few:
            raise RetryableError(one_line(f"{summary}: {first.summary}")) from first.error
        log.warning("This step goes on although %s; the first is to %s", summary, row, exc_info=first.error)
    if too_few:
        raise UserError(f"only {num_kept} of {total} completions can be compared; all rewards gave None for the others")
