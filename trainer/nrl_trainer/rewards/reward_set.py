"""All rewards of a run, loaded into one process."""

from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError
from nrl_api.spec.rewards import BUILT_IN, Reward
from nrl_api.spec.root import TrainingSpec
from nrl_trainer import failures, user_code
from nrl_trainer.rewards.auxiliary_client import AuxiliaryEngineLost
from nrl_trainer.rewards.built_in import BuiltInReward
from nrl_trainer.rewards.functions import FunctionReward
from nrl_trainer.rewards.judge import JudgeReward
from nrl_trainer.rewards.protocol import AuxiliaryTransports, RewardFn, RewardInput, RewardOutcome

JobOutcomes = list[list[RewardOutcome]]  # For each reward of a list, and each entry.


@dataclass(frozen=True)
class ScoringJob:
    field: str  # That of the list of rewards, under `spec`.
    entries: Sequence[RewardInput]


@dataclass(frozen=True)
class CodePaths:
    project: Path  # Rewards are imported from here.
    workdir: Path  # And run here.


@dataclass(frozen=True)
class RewardSet:
    folders: CodePaths
    graders: dict[str, list[RewardFn]]  # As `spec.reward_lists`.

    @classmethod
    def load(cls, spec: TrainingSpec, folders: CodePaths) -> "RewardSet":
        lists = spec.reward_lists.items()
        return cls(folders, {field: [load(each, field, spec, folders) for each in some] for field, some in lists})

    def grade(self, job: ScoringJob, models: AuxiliaryTransports) -> JobOutcomes:
        try:
            with chdir(self.folders.workdir):
                return [grader(job.entries, models) for grader in self.graders[job.field]]
        except AuxiliaryEngineLost as lost:
            how = failures.describe(lost.__cause__ or lost)
            cause = how.cause if how.cause and how.cause.budget else Cause.CRASHED
            message = f"an engine of spec.auxiliaryModels failed: {how.message}"
            raise RetryableError(message, cause, how.address) from lost.__cause__


def load(reward: Reward, field: str, spec: TrainingSpec, folders: CodePaths) -> RewardFn:
    """`field` is that of its list."""
    subject = f"spec.{field}: {reward.curve}"
    models = spec.auxiliary_models or []
    if reward.name == "judge":
        return JudgeReward(reward, subject, reward.model or models[0].name)
    if reward.name in BUILT_IN:
        longest = spec.data.max_tokens if spec.workflow else spec.rollout.max_new_tokens
        return BuiltInReward.of(reward, subject, longest, spec.reward_lists[field])
    with chdir(folders.workdir):
        function = FunctionReward(reward, user_code.load(reward.name, folders.project, subject), subject)
    if function.asks_models and not models:
        raise UserError(f"{subject}: takes auxiliary_models, and there are none; add spec.auxiliaryModels")
    return function


def reward_list_field(spec: TrainingSpec, field: str) -> str:
    """The field of the rewards for the data set `field`."""
    return own if (own := f"data.{field}.rewards") in spec.reward_lists else "rewards"
