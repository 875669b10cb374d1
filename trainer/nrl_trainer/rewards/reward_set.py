"""Loads a run's rewards into one process, and runs them there."""

from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from nrl_api.errors import UserError
from nrl_api.spec.rewards import BUILT_IN, Reward
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer import user_code
from nrl_trainer.rewards.auxiliary_client import reporting_lost_engines
from nrl_trainer.rewards.built_in import BuiltInReward
from nrl_trainer.rewards.code.reward import CodeReward
from nrl_trainer.rewards.functions import FunctionReward
from nrl_trainer.rewards.judge import JudgeReward
from nrl_trainer.rewards.protocol import AuxiliaryTransports, RewardFn, RewardInput, RewardOutcome, RewardResources
from nrl_trainer.rewards.reward_model import ModelReward
from nrl_trainer.sandboxes.protocol import SandboxPool


@dataclass(frozen=True)
class ScoringJob:
    """Completions that are to be scored by one list of rewards."""

    list_field: str  # The field of that list, under `spec`.
    inputs: Sequence[RewardInput]


@dataclass(frozen=True)
class JobResult:
    """What came of a `ScoringJob`."""

    outcomes: list[list[RewardOutcome]]  # Indexed by the reward, and then by the input.
    replays: int


@dataclass(frozen=True)
class CodePaths:
    """The folder that rewards are imported from, and the one that they run in."""

    project: Path
    workdir: Path


@dataclass(frozen=True)
class RewardSet:
    """All rewards of a run, loaded. The driver has one, and so has each reward worker."""

    paths: CodePaths
    reward_fns: dict[str, list[RewardFn]]  # With the keys and the order of `spec.reward_lists`.

    @classmethod
    def load(cls, spec: TrainingSpec, paths: CodePaths) -> "RewardSet":
        reward_fns = {
            list_field: [load_reward(reward, list_field, spec, paths) for reward in rewards]
            for list_field, rewards in spec.reward_lists.items()
        }
        return cls(paths, reward_fns)

    def run(self, job: ScoringJob, models: AuxiliaryTransports, sandboxes: SandboxPool | None) -> JobResult:
        """Calls each reward of the job's list on the job's inputs."""
        resources = RewardResources(models, sandboxes)
        with reporting_lost_engines(), chdir(self.paths.workdir):
            outcomes = [reward_fn(job.inputs, resources) for reward_fn in self.reward_fns[job.list_field]]
        return JobResult(outcomes, resources.replays)


def load_reward(reward: Reward, list_field: str, spec: TrainingSpec, paths: CodePaths) -> RewardFn:
    """Loads one entry of the list of rewards at `list_field`."""
    field = f"spec.{list_field}: {reward.curve}"
    if reward.name == "judge":
        return JudgeReward(reward, field, spec.model_of(reward))
    if reward.name == "reward-model":
        return ModelReward(spec.model_of(reward))
    if reward.name == "code":
        assert spec.sandbox_pool, "this reward implies a pool"
        return CodeReward(reward, spec.reward_lists[list_field], spec.sandbox_pool)
    if reward.name in BUILT_IN:
        return BuiltInReward.from_spec(reward, field, spec.reward_lists[list_field])
    with chdir(paths.workdir):
        reward_fn = FunctionReward(reward, user_code.load(reward.name, paths.project, field), field, spec)
    if reward_fn.uses_auxiliary_models and not spec.auxiliary_models:
        raise UserError(f"{field}: takes auxiliary_models, and there are none; add spec.auxiliaryModels")
    return reward_fn


def reward_list_field(spec: TrainingSpec, data_field: str) -> str:
    """Returns the field of the rewards that score a data set: the set's own list, or else the run's."""
    list_field = f"data.{data_field}.rewards"
    return list_field if list_field in spec.reward_lists else "rewards"
