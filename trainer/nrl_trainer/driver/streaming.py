"""Keeps the engines at work on later groups while the trainer learns, for `rollout.maxStaleness` above 0.

    top_up ──> generating ──collect──> generated ──score──> scored ──take_round──> a step's batch

`GroupSchedule` decides how many groups may begin, and which ones a round takes. Nothing here is in a checkpoint: the
training state knows which prompts have not been learned from, and a resumed run generates those again.
"""

from dataclasses import dataclass, field

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.driver.batches import BatchBuilder
from nrl_trainer.experience import Group
from nrl_trainer.rewards.protocol import TrlTrainerState
from nrl_trainer.rewards.scorer import EpisodeScores, Scorer, require_few_failures
from nrl_trainer.rollout.group_schedule import GroupSchedule
from nrl_trainer.rollout.manager import RolloutManager, require_fresh
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.samples import derive_seed

_MAX_NEW_ROUNDS = 2  # For each one that the trainer takes.
_REPORT_SECONDS = 0.02  # For the engines and the episode workers to say what has ended.


@dataclass(frozen=True)
class _ScoredGroup:
    generated: Group
    scored: Group | None  # None if errors have left too few of its episodes.


@dataclass
class _SubmittedRound:
    """The prompts of one request, by position, and what is known of those that have been scored."""

    size: int
    generated: dict[int, Group] = field(default_factory=dict)
    scores: dict[int, list[EpisodeScores]] = field(default_factory=dict)
    scored: list[Group] = field(default_factory=list)


@dataclass(frozen=True)
class Round:
    """The groups that the trainer takes at once."""

    positions: list[int]  # Of their prompts in the data.
    generated: list[Group]
    scored: list[Group]  # Without what could not be scored.


class RolloutStream:
    """The training groups that are under way."""

    def __init__(self, spec: TrainingSpec, rollouts: RolloutManager, scorer: Scorer) -> None:
        self._spec = spec
        self._rollouts = rollouts
        self._scorer = scorer
        self._schedule: GroupSchedule[_ScoredGroup] = GroupSchedule(spec.round_size, spec.rollout.max_staleness)
        self._positions: dict[RolloutRequest, dict[int, int]] = {}  # Of each request's unfinished rows.
        self._unscored: dict[int, Group] = {}
        self._submitted_round_of: dict[int, _SubmittedRound] = {}  # By each position that has yet to be scored.

    @property
    def has_unscored_groups(self) -> bool:
        return bool(self._unscored)

    def top_up(self, builder: BatchBuilder, version: int, total_steps: int) -> None:
        """Sets the engines to work on more prompts, as far as the trainer needs them and can learn from them in time.

        Groups that lie ready only grow stale. So the engines get further ahead by a round whenever no whole round has
        ended, and fall back by one whenever two have.
        """
        spec = self._spec
        engine_version = self._rollouts.weight_version
        for _ in range(2):  # The first may only bring a report from before the last step.
            self.collect(_REPORT_SECONDS)
        ended_rounds = (self._schedule.num_finished + len(self._unscored)) // spec.round_size
        # In whole rounds, since errors are tolerated as a share of each request.
        num_needed = max(0, _MAX_NEW_ROUNDS - ended_rounds) * spec.round_size
        num_wanted = len(self._schedule) + min(num_needed, self._schedule.room(version, engine_version, total_steps))
        new_positions = [position for position in builder.upcoming(num_wanted) if position not in self._schedule]
        for start in range(0, len(new_positions), spec.round_size):
            positions = new_positions[start : start + spec.round_size]
            seed = (spec.training.seed, "from", positions[0])
            request = RolloutRequest(builder.prompts_at(positions), spec.algorithm.group_size, seed, streams=True)
            self._schedule.admit(positions, engine_version)
            self._positions[request] = dict(enumerate(positions))
            self._submitted_round_of |= dict.fromkeys(positions, _SubmittedRound(len(positions)))
            self._rollouts.submit(request)
        self.collect(seconds=0)  # Episodes begin only at a poll, and a round that is ready needs none.

    def collect(self, seconds: float) -> bool:
        """Waits up to `seconds` for groups to end. Returns whether any work has, so that the run is not stalled."""
        if not self._positions:
            return False
        progress = self._rollouts.poll_groups(list(self._positions), seconds)
        for finished in progress.groups:
            unfinished_rows = self._positions[finished.request]
            self._unscored[unfinished_rows.pop(finished.row)] = finished.group
            if not unfinished_rows:
                del self._positions[finished.request]
        return progress.advanced

    def score(self, state: TrlTrainerState) -> None:
        """Runs the rewards on the groups that have ended since the last call.

        Errors are tolerated as a share of each request. A round would overstate them, since failures tend to end first.
        """
        min_group_size = self._spec.algorithm.min_group_size
        groups = self._unscored
        self._unscored = {}
        seed = derive_seed(self._spec.training.seed, "rewards", min(groups)) % 2**32
        scores = self._scorer.scores_of_large_groups(groups, min_group_size, seed, state)
        for position, group in groups.items():
            scored = self._scorer.with_rewards({position: group}, scores, min_group_size)
            self._schedule.finish(position, _ScoredGroup(group, scored[0] if scored else None))
            submitted = self._submitted_round_of.pop(position)
            submitted.generated[position] = group
            submitted.scores[position] = scores.get(position, [])
            submitted.scored += scored
            if len(submitted.generated) == submitted.size:
                require_few_failures(submitted.generated, submitted.scores, submitted.scored, min_group_size)

    def take_round(self, version: int) -> Round | None:
        """Returns the oldest scored groups, or None if the trainer must wait for more."""
        taken = self._schedule.take_round(version)
        if taken is None:
            return None
        generated = [result.generated for result in taken.values()]
        require_fresh(generated, version, self._spec.rollout.max_staleness)
        return Round(list(taken), generated, [result.scored for result in taken.values() if result.scored])
