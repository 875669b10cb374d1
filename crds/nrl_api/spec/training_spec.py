"""The spec of a run of nrl's own trainer, with the checks and the derived values that only such a run has."""

import math
from typing import Self

from pydantic import Field, model_validator

from nrl_api.schema.base import FieldError
from nrl_api.spec import generated_rows
from nrl_api.spec.algorithm import GROUP_ADVANTAGES
from nrl_api.spec.combinations import RULES_OUT_DELTA_SYNC
from nrl_api.spec.data import DEFAULT_MAX_TOKENS, Data, EvalSet, Source
from nrl_api.spec.environment import Environment
from nrl_api.spec.parallelism import CONTEXT_NEEDS
from nrl_api.spec.recovery import Best
from nrl_api.spec.rewards import Reward
from nrl_api.spec.root import Spec
from nrl_api.spec.training import Model
from nrl_api.spec.workflow import Workflow


class TrainingSpec(Spec):
    """The spec of a run of our trainer, which always has a model and must fit its hardware."""

    model: Model
    data: Data = Field(default_factory=Data)

    @model_validator(mode="after")
    def _check_hardware(self) -> Self:
        self._require_fit_to_hardware()
        for index in range(len(self.cluster.trainer.alternatives or ())):
            try:
                self.with_alternative(index)._require_fit_to_hardware()
            except FieldError as error:
                raise FieldError(f"cluster.trainer.alternatives[{index}]", f"with it, {error.field}: {error}") from None
        return self

    def _require_fit_to_hardware(self) -> None:
        self.training.parallelism.require_fit(self.cluster.trainer)
        splits_samples = self.training.backend == "megatron" and self.training.parallelism.context > 1
        if splits_samples and (not self.cluster.trainer.gpus or self.model.dtype == "float32"):
            raise FieldError("training.parallelism.context", CONTEXT_NEEDS)
        self.rollout.require_fit(self.cluster)
        ranks = self.data_parallel_size
        group_size = self.algorithm.samples_per_row
        if self.training.batch_size * group_size < ranks:
            raise FieldError(
                "training.batchSize",
                f"{self.training.batch_size} prompts × {group_size} completions cannot be split among {ranks} "
                f"data-parallel ranks; batchSize may be {math.ceil(ranks / group_size)} or more",
            )
        samples = self.training.batch_size * group_size
        self.algorithm.fit_mini_batches(self.training.batch_size, group_size)
        if self.algorithm.updates.mini_batches > samples:
            raise FieldError("algorithm.updates.miniBatches", f"may be at most the {samples} completions of a step")

    @model_validator(mode="after")
    def _check_generated_rows(self) -> Self:
        generated_rows.require_valid(self.data, self.workflow_of)
        return self

    @model_validator(mode="after")
    def _check_curriculum(self) -> Self:
        curriculum = self.data.curriculum
        if curriculum and self.algorithm.group_size == 1 and not curriculum.has_bounds:
            raise FieldError("data.curriculum", "needs hardBelow or easyAbove, since a group has one completion")
        return self

    @model_validator(mode="after")
    def _check_sources_without_rewards(self) -> Self:
        algorithm = self.algorithm
        if algorithm.name != "distill" or self.mode == "evaluate":
            return self
        if not self.has_training_rewards and algorithm.sampling != "all":
            raise FieldError("algorithm.sampling", "chooses groups by their rewards, and the run has none; remove it")
        has_unscored_source = any(map(self.is_only_distilled, self.data.sets))
        compares_across_groups = algorithm.advantage not in (*GROUP_ADVANTAGES, "none")
        if self.has_training_rewards and has_unscored_source and compares_across_groups:
            raise FieldError(
                "algorithm.advantage", "must compare within groups, since some sources of data.mixture have no rewards"
            )
        return self

    @model_validator(mode="after")
    def _check_that_each_set_is_scored(self) -> Self:
        for path in self._scored_sets():
            workflow = self.workflow_of(path)
            has_only_tools = isinstance(workflow, Workflow) and workflow.tools
            is_distilled = self.algorithm.name == "distill" and self.teacher_of(path)
            if has_only_tools and not (self.rewards or f"data.{path}.rewards" in self.reward_lists or is_distilled):
                raise FieldError(f"data.{path}.rewards", "required, since built-in tools give no reward")
        return self

    @property
    def learns(self) -> bool:
        """Whether the run updates the model's weights."""
        return self.mode in ("train", "learn")

    @property
    def best_checkpoint(self) -> Best:
        """The criterion for the best checkpoint, with the default filled in."""
        return Best.of_spec(self.document())

    @property
    def has_engines(self) -> bool:
        """Whether the run needs inference engines, to sample for training or for evaluation."""
        return self.algorithm.is_online and (self.mode != "learn" or bool(self.data.eval))

    @property
    def has_train_workers(self) -> bool:
        """Whether the run needs training workers. Evaluating a checkpoint does, since engines cannot load one."""
        has_checkpoint = bool(self.resume_from or self.evaluation.run or self.model.from_run)
        return self.learns or not self.algorithm.is_online or has_checkpoint

    @property
    def may_sync_deltas(self) -> bool:
        """Whether weight syncs may send only what has changed, if the precision turns out to be bfloat16."""
        is_allowed = self.learns and self.rollout.weight_sync.delta is not False
        return is_allowed and not RULES_OUT_DELTA_SYNC.holds(self.document())

    @property
    def max_episode_tokens(self) -> int:
        """The most tokens of a prompt together with all that is sampled or given after it, in training."""
        return self._episode_tokens(self.rollout.max_new_tokens)

    @property
    def max_engine_tokens(self) -> int:
        """The same for the engines, which also serve evaluation sets that have a `maxNewTokens` of their own."""
        own_limits = [eval_set.max_new_tokens or 0 for eval_set in self.data.eval or ()]
        return self._episode_tokens(max([self.rollout.max_new_tokens, *own_limits]))

    @property
    def may_evaluate_in_background(self) -> bool:
        """Whether the trainer can take steps while the engines keep an earlier step's weights."""
        return bool(self.rollout.max_staleness or (self.mode == "learn" and self.cluster.rollout))

    @property
    def episodes_run_in_lockstep(self) -> bool:
        """Whether all episodes take each turn together, which lets a run on CPUs repeat bit for bit."""
        engines_have_gpus = (self.cluster.rollout or self.cluster.trainer).gpus
        # The episodes that fill an OpenEnv server would wait, for their turn, for one that waits for a session.
        has_openenv = any(
            isinstance(workflow, Environment) and workflow.kind == "openenv" for workflow in self.workflows.values()
        )
        return not (engines_have_gpus or self.rollout.max_staleness or has_openenv)

    @property
    def workflows_with_sandboxes(self) -> set[str]:
        """The keys of those `workflows` whose episodes may take a sandbox."""
        if not self.sandbox_pool:
            return set()
        return {
            field
            for field, workflow in self.workflows.items()
            if isinstance(workflow, Workflow) or workflow.kind == "verifiers"
        }

    @property
    def teachers(self) -> set[str]:
        """The names of the auxiliary models that the policy is distilled from."""
        names = [self.algorithm.teacher, *(source.teacher for source in self.data.mixture or ())]
        return {name for name in names if name}

    @property
    def reward_models(self) -> set[str]:
        """The names of the auxiliary models that a reward of the kind `reward-model` queries."""
        rewards = (reward for rewards in self.reward_lists.values() for reward in rewards)
        return {self.model_of(reward) for reward in rewards if reward.name == "reward-model"}

    def model_of(self, reward: Reward) -> str:
        """Returns the name of the auxiliary model that a judge or a reward model queries."""
        assert self.auxiliary_models, "a spec without them is refused"
        return reward.model or self.auxiliary_models[0].name

    def teacher_of(self, data_field: str) -> str | None:
        """Returns the name of the teacher for the rows of `spec.data.<data_field>`, if they have one."""
        data_set = self.data.sets.get(data_field)
        if isinstance(data_set, EvalSet):
            return None
        return (data_set.teacher if isinstance(data_set, Source) else None) or self.algorithm.teacher

    def is_only_distilled(self, data_field: str) -> bool:
        """Whether the completions for `spec.data.<data_field>` have a teacher, and nothing that scores them."""
        if self.algorithm.name != "distill" or self.rewards or self.workflow_field(data_field) or self.mode == "learn":
            return False
        is_sampled_for = data_field.startswith(("train", "mixture"))
        return is_sampled_for and f"data.{data_field}.rewards" not in self.reward_lists

    @property
    def reward_labels(self) -> set[str]:
        """The labels of all rewards, under which they are parts of a completion's reward."""
        return {reward.curve for rewards in self.reward_lists.values() for reward in rewards}

    @property
    def round_size(self) -> int:
        """The number of prompts that are sampled for at a time."""
        return self.algorithm.round_size or self.training.batch_size

    def _episode_tokens(self, max_new_tokens: int) -> int:
        if self.workflows or not self.algorithm.is_online:
            return self.data.max_tokens
        one_turn = self.data.max_prompt_tokens + max_new_tokens
        # The API server fills in the default, which must not cut short a `maxNewTokens` that the user did give.
        return one_turn if self.data.max_tokens == DEFAULT_MAX_TOKENS else min(one_turn, self.data.max_tokens)

    @property
    def data_parallel_size(self) -> int:
        """The number of data-parallel replicas among which a batch is split."""
        return self.cluster.trainer.ranks // self.training.parallelism.ranks_per_sample


def spec_model_for(document: object) -> type[Spec]:
    """Returns the model to validate a spec with."""
    return Spec if isinstance(document, dict) and document.get("entrypoint") is not None else TrainingSpec
