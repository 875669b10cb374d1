"""The spec of an RLRun: the experiment and the hardware that a user asks for.

Each field declares when it may change and which runs read it; `schema/markers.py` explains the markers. The rules that
follow from them are derived at the end of this module, once the fields exist.
"""

import json
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from nrl_api.schema.base import CelRule, FieldError, Json, Strict
from nrl_api.schema.cel import cel_rules, enforce
from nrl_api.schema.markers import Affects, Changes, Needs, ReadBy
from nrl_api.schema.string_types import Argument, LabelName, LabelValue, RunName, Word
from nrl_api.spec import (
    auxiliary_models,
    buffer,
    combinations,
    entrypoint,
    episodes,
    mutability,
    pod_sizes,
    sweep,
    teachers,
)
from nrl_api.spec.algorithm import Algorithm
from nrl_api.spec.auxiliary_models import MAX_MODELS, AuxiliaryModel
from nrl_api.spec.buffer import Buffer
from nrl_api.spec.cluster import Cluster
from nrl_api.spec.code import Code
from nrl_api.spec.data import Data, ScoredSet, Source
from nrl_api.spec.entrypoint import COMMAND_RULE, NEMO_CHECKPOINTS, overrides, require_command
from nrl_api.spec.environment import Environment
from nrl_api.spec.modes import Evaluation, Mode
from nrl_api.spec.monitors import Monitors
from nrl_api.spec.parallelism import PARALLELISM_RULES
from nrl_api.spec.pods import STORAGE_PATH, EnvFrom, EnvVar, Mount, Replicas, Workers
from nrl_api.spec.recovery import Checkpoints, Deadlines, Resume, ResumeFrom, Retries, Storage
from nrl_api.spec.rewards import Reward, Rewards
from nrl_api.spec.rollout import ROLLOUT_RULES, Rollout
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_api.spec.services import Service
from nrl_api.spec.sweep import Sweep
from nrl_api.spec.training import Model, Training, WarmUp
from nrl_api.spec.workflow import Workflow

_UNIQUE_KEYS = {"env": "name", "mounts": "mountPath", "services": "name"}
MAX_BYTES = 200_000  # The preflight pod gets the spec in an annotation, and those hold 256 KiB.


class Spec(Strict):
    """The spec of any run. One of our trainer is a `TrainingSpec`, and one with an `entrypoint` is just this."""

    mode: Annotated[Mode, Changes.NEVER, ReadBy.TRAINER] = Field(
        default="train",
        description="`train` generates and learns. `evaluate` only evaluates on `data.eval`, `generate` only fills "
        "the buffer, and `learn` only trains from it.",
    )
    model: Annotated[Model | None, Changes.NEVER, ReadBy.TRAINER] = Field(
        default=None, description="The model to train. It is required without `entrypoint`."
    )
    algorithm: Annotated[Algorithm, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default_factory=Algorithm, description="The algorithm, which turns data and rewards into updates."
    )
    data: Annotated[Data | None, Changes.NEVER, ReadBy.TRAINER] = Field(
        default=None, description="The data to train and evaluate on. It is required without `entrypoint`."
    )
    rewards: Annotated[Rewards | None, Changes.WHILE_STOPPED, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default=None, description="The reward functions. A completion's reward is their weighted sum. RL requires them."
    )
    auxiliary_models: Annotated[list[AuxiliaryModel] | None, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default=None,
        min_length=1,
        max_length=MAX_MODELS,
        description="Frozen models: judges, reward models, teachers, and those that your reward functions query.",
    )
    workflow: Annotated[Workflow | None, Changes.WHILE_STOPPED, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default=None,
        description="A function of yours, or built-in tools, for a multi-turn episode in place of a single completion.",
    )
    environment: Annotated[Environment | None, Changes.WHILE_STOPPED, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default=None, description="In place of `workflow`, a library's environment, which runs in pods of its own."
    )
    sandbox: Annotated[
        SandboxPoolSpec | None, Changes.WHILE_STOPPED, ReadBy.TRAINER, Needs.ROLLOUTS, Affects.PLACEMENT
    ] = Field(
        default=None,
        description="A pool of sandboxes for code that the model writes. `{}` turns it on, and so do the reward "
        "`code` and `workflow.tools`.",
    )
    warm_up: Annotated[WarmUp | None, Changes.WHILE_STOPPED, ReadBy.TRAINER, Needs.UPDATES] = Field(
        default=None, description="Runs SFT before the algorithm, in the same run."
    )
    evaluation: Annotated[Evaluation, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default_factory=Evaluation, description="Says when the run evaluates on `data.eval`."
    )
    buffer: Annotated[Buffer, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default_factory=Buffer, description="Says where scored completions are kept."
    )
    project: Annotated[LabelValue | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN] = Field(
        default=None, min_length=1, description="Groups runs in the monitors, and in `kubectl nrl list --project`."
    )
    monitors: Annotated[Monitors | None, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default=None, description="The experiment trackers that get the metrics, besides the run directory."
    )
    entrypoint: Annotated[list[Argument] | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN] = Field(
        default=None,
        min_length=1,
        max_length=256,
        description="Runs a Ray program of your own in place of our trainer. It lists the command and its arguments, "
        "and no shell reads it.",
    )
    framework: Annotated[Literal["nemo-rl"] | None, Changes.WHILE_STOPPED, ReadBy.ENTRYPOINT] = Field(
        default=None,
        description="Names the framework that `entrypoint` starts, so that nrl tells it of the cluster and parses "
        "its output.",
    )
    code: Annotated[Code | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN, Affects.PLACEMENT] = Field(
        default=None, description="Your own code, and the packages that it needs."
    )
    training: Annotated[Training, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default_factory=Training, description="The training backend, the optimizer and the length of the run."
    )
    rollout: Annotated[Rollout, Changes.WHILE_STOPPED, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default_factory=Rollout, description="Says how completions are sampled."
    )
    cluster: Annotated[Cluster, Changes.PER_FIELD, ReadBy.ANY_RUN, Affects.PLACEMENT] = Field(
        default_factory=Cluster, description="The pods of the run, and their hardware."
    )
    checkpoints: Annotated[Checkpoints, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default_factory=Checkpoints, description="Says when checkpoints are saved, and which are kept."
    )
    storage: Annotated[Storage | None, Changes.NEVER, ReadBy.ANY_RUN, Needs.CLUSTER, Affects.PLACEMENT] = Field(
        default=None, description="The storage that holds the run directory. Defaults to the profile's."
    )
    resume_from: Annotated[ResumeFrom | None, Changes.NEVER, ReadBy.TRAINER] = Field(
        default=None, description="Starts the run from a checkpoint of another run."
    )
    retries: Annotated[Retries, Changes.LIVE, ReadBy.ANY_RUN, Needs.CLUSTER] = Field(
        default_factory=Retries, description="Limits how often the run restarts after a failure."
    )
    deadlines: Annotated[Deadlines, Changes.WHILE_STOPPED, ReadBy.ANY_RUN] = Field(
        default_factory=Deadlines,
        description="Limits how long the run may take to start, to make progress and to finish.",
    )
    ttl_seconds_after_finished: Annotated[int | None, Changes.LIVE, ReadBy.ANY_RUN, Needs.CLUSTER] = Field(
        default=None, ge=0, le=10**9, description="Deletes the RLRun this long after it ends. Its run directory stays."
    )
    keep_cluster_seconds: Annotated[int | None, Changes.LIVE, ReadBy.ANY_RUN, Needs.CLUSTER] = Field(
        default=None,
        ge=1,
        le=86400,
        description="The pods stay for this long after the run ends, with their GPUs, for `launch --replace`.",
    )
    debug: Annotated[bool, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default=False,
        description="If true, `breakpoint()` and uncaught exceptions pause until `kubectl nrl debug` attaches.",
    )
    env: Annotated[list[EnvVar] | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN, Affects.PLACEMENT] = Field(
        default=None, max_length=64, description="Environment variables for the driver and all workers."
    )
    env_from: Annotated[
        list[EnvFrom] | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN, Needs.CLUSTER, Affects.PLACEMENT
    ] = Field(
        default=None, max_length=16, description="The Secrets and ConfigMaps whose keys become environment variables."
    )
    mounts: Annotated[list[Mount] | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN, Needs.CLUSTER, Affects.PLACEMENT] = (
        Field(default=None, max_length=16, description="Additional volumes to mount in every pod.")
    )
    fs_group: Annotated[int | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN] = Field(
        default=None,
        ge=1,
        le=2**31 - 1,
        description="Kubernetes gives every file of the pods' writable claims to this group, and lets it write. It "
        "is for a new volume that root owns, and not for a share that others use. Defaults to the "
        "profile's, or to none.",
    )
    image: Annotated[Word | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN, Needs.CLUSTER, Affects.PLACEMENT] = Field(
        default=None, description="The trainer's image. Defaults to the chart's, for CUDA or CPUs as the run needs."
    )
    profile: Annotated[RunName | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN, Needs.CLUSTER, Affects.PLACEMENT] = Field(
        default=None, description="The site's RLProfile. Defaults to the one named `default`, if it exists."
    )
    queue: Annotated[LabelName | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN, Needs.CLUSTER, Affects.PLACEMENT] = Field(
        default=None,
        description="Kueue's LocalQueue, or a queue of Volcano, KAI or YuniKorn. Defaults to the profile's.",
    )
    priority: Annotated[LabelName | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN, Needs.CLUSTER, Affects.PLACEMENT] = (
        Field(
            default=None,
            description="A WorkloadPriorityClass in a queue of Kueue, and otherwise a PriorityClass. Defaults to the "
            "profile's.",
        )
    )
    services: Annotated[list[Service] | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN, Affects.PLACEMENT] = Field(
        default=None,
        min_length=1,
        max_length=8,
        description="Servers, such as a sandbox, that are ready before the job starts and are removed with it.",
    )
    sweep: Annotated[Sweep | None, Changes.LIVE, ReadBy.ANY_RUN, Needs.CLUSTER] = Field(
        default=None, description="Limits how many runs of a sweep are active at once, and stops those that lose."
    )
    resume: Annotated[Resume | None, Changes.WHILE_STOPPED, ReadBy.ANY_RUN] = Field(
        default=None, description="Resumes a run that has ended, or takes it back. `kubectl nrl resume` sets it."
    )
    suspend: Annotated[bool, Changes.LIVE, ReadBy.ANY_RUN] = Field(
        default=False, description="True saves a checkpoint and frees the pods; false resumes."
    )

    @model_serializer(mode="wrap")
    def _only_what_applies(self, dump: SerializerFunctionWrapHandler) -> Json:
        """Leaves out the preset's group size in the mode `learn`, where a spec that has one is refused."""
        document: Json = dump(self)
        if self.mode == "learn" and "group_size" not in self.algorithm.model_fields_set:
            document.get("algorithm", {}).pop("groupSize", None)
        return document

    @model_validator(mode="after")
    def _fill_training_defaults(self) -> Self:
        vars(self)["training"] = self.training.with_defaults_for(self.model)
        if not self.has_training_rewards:
            self.algorithm.learn_without_rewards()
        return self

    @model_validator(mode="after")
    def _check_unique_keys(self) -> Self:
        document = self.document()
        for field, key in _UNIQUE_KEYS.items():
            for value, count in Counter(item[key] for item in document.get(field, [])).items():
                if count > 1:
                    raise FieldError(field, f"the {key} {value} is given {count} times")
        return self

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        require_command(self.entrypoint)
        document = self.document()
        if "data" not in self.model_fields_set:
            document["data"] = None  # The empty default of `TrainingSpec` must not count as set.
        enforce(_RULES, document)
        return self

    @property
    def reward_lists(self) -> dict[str, list[Reward]]:
        """The run's `rewards`, and those of each data set that has its own, by their paths under `spec`."""
        lists = {"rewards": self.rewards} if self.rewards else {}
        for path, data_set in self._scored_sets().items():
            if data_set.rewards:
                lists[f"data.{path}.rewards"] = data_set.rewards
        return lists

    @property
    def workflows(self) -> dict[str, Workflow | Environment]:
        """The run's workflow or environment, and that of each data set that has its own, by its path under `spec`."""
        owners: dict[str, Spec | ScoredSet] = {"": self}
        owners |= {f"data.{path}.": data_set for path, data_set in self._scored_sets().items()}
        workflows: dict[str, Workflow | Environment] = {}
        for prefix, owner in owners.items():
            if owner.workflow:
                workflows[f"{prefix}workflow"] = owner.workflow
            if owner.environment:
                workflows[f"{prefix}environment"] = owner.environment
        return workflows

    def workflow_field(self, data_field: str) -> str | None:
        """Returns the key in `workflows` for the rows of `spec.data.<data_field>`, or None for single turns."""
        workflows = self.workflows
        candidates = (f"{prefix}{key}" for prefix in (f"data.{data_field}.", "") for key in episodes.WORKFLOW_FIELDS)
        return next((field for field in candidates if field in workflows), None)

    def workflow_of(self, data_field: str) -> Workflow | Environment | None:
        """Returns the workflow or the environment for the rows of `spec.data.<data_field>`, if they have one."""
        field = self.workflow_field(data_field)
        return self.workflows[field] if field else None

    @property
    def sandbox_pool(self) -> SandboxPoolSpec | None:
        """The run's `sandbox`, or the default pool if something of the spec cannot do without one."""
        rewards = (reward for rewards in self.reward_lists.values() for reward in rewards)
        has_code_reward = any(reward.name == "code" for reward in rewards)
        has_built_in_tools = any(workflow.uses_sandboxes for workflow in self.workflows.values())
        return self.sandbox or (SandboxPoolSpec() if has_code_reward or has_built_in_tools else None)

    @property
    def workers(self) -> dict[str, Workers]:
        """All groups of Ray's worker pods that the run has, by role."""
        episode_pods = {"episodes": (self.cluster.episodes or Replicas()).as_workers()} if self.workflows else {}
        return self.cluster.workers | episode_pods

    def with_alternative(self, alternative: int | None) -> Self:
        """Returns the spec with that one of `cluster.trainer.alternatives` as its trainer. None is the first choice."""
        if alternative is None:
            return self
        cluster = self.cluster.model_copy(update={"trainer": self.cluster.trainer.choice(alternative)})
        return self.model_copy(update={"cluster": cluster})

    @property
    def warm_up_steps(self) -> int:
        """The number of SFT steps before the algorithm's own."""
        return self.warm_up.steps if self.warm_up else 0

    def _scored_sets(self) -> dict[str, ScoredSet]:
        data_sets = self.data.sets if self.data else {}
        return {path: data_set for path, data_set in data_sets.items() if isinstance(data_set, ScoredSet)}

    @property
    def has_training_rewards(self) -> bool:
        """Whether anything scores the completions that are trained on. Those in a buffer have been scored."""
        sources = self.data.mixture or () if self.data else ()
        owners: list[Spec | Source] = [self, *sources]
        return self.mode == "learn" or any(owner.rewards or owner.workflow or owner.environment for owner in owners)

    @property
    def functions(self) -> dict[str, str]:
        """Each `module:function` that the spec names, by its path under `spec`."""
        names = {}
        for path, rewards in self.reward_lists.items():
            for index, reward in enumerate(rewards):
                names[f"{path}[{index}].name"] = reward.name
        for path, name in self.algorithm.functions.items():
            names[f"algorithm.{path}"] = name
        for path, workflow in self.workflows.items():
            if isinstance(workflow, Workflow) and workflow.name:
                names[f"{path}.name"] = workflow.name
            if isinstance(workflow, Environment) and workflow.kind == "openenv" and workflow.name:
                names[f"{path}.name"] = workflow.name
        for path, data_set in (self.data.sets if self.data else {}).items():
            if data_set.row_function:
                names[f"data.{path}.path"] = data_set.row_function
        return {path: name for path, name in names.items() if ":" in name}

    def oversized_pods(self) -> list[str]:
        """Returns an error if the run's pods would be too large together, and otherwise nothing."""
        volumes = [*(self.env_from or ()), *(self.mounts or ())]
        return pod_sizes.size_errors(self.workers, self.services or (), self.env or (), volumes)

    def cluster_errors(self) -> list[str]:
        """Returns the reasons why this valid spec still cannot start on a cluster."""
        if not self.storage:
            return ["spec.storage.claimName: a cluster run needs a claim, or else a uri, for its checkpoints and logs"]
        folder = overrides(self.entrypoint or []).get(NEMO_CHECKPOINTS) if self.framework else None
        if folder and not folder.startswith(f"{STORAGE_PATH}/"):
            return [
                f"spec.entrypoint: {NEMO_CHECKPOINTS} must be under {STORAGE_PATH}, where it is tracked, or left out"
            ]
        if self.cluster.topology and not self.cluster.topology.key:
            return ["spec.cluster.topology.key: required, since the run's profile has no topologyKey"]
        if (size := len(json.dumps(self.document()))) > MAX_BYTES:
            return [f"spec: may have {MAX_BYTES} bytes, but has {size}; put long texts in files"]
        if too_large := self.oversized_pods():
            return too_large
        claims = [mount.mount_path for mount in self.mounts or () if mount.persistent_volume_claim]
        if self.storage.claim_name:
            claims.append(STORAGE_PATH)
        return self.buffer.cluster_errors(claims)


def _unique_key_rule(field: str, key: str) -> CelRule:
    cel = f"!has(self.{field}) || self.{field}.all(a, self.{field}.exists_one(b, a.{key} == b.{key}))"
    return CelRule(cel, f"each {key} may be given once", field)


LIVE_FIELDS = mutability.live_fields(Spec)
_RULES = (
    *entrypoint.validation_rules(Spec),
    *combinations.validation_rules(Spec),
    *auxiliary_models.SPEC_RULES,
    *teachers.SPEC_RULES,
    *episodes.SPEC_RULES,
    *buffer.SPEC_RULES,
    *sweep.SPEC_RULES,
)
Spec.rules = (
    *PARALLELISM_RULES,
    *ROLLOUT_RULES,
    COMMAND_RULE,
    *cel_rules(_RULES),
    *(_unique_key_rule(field, key) for field, key in _UNIQUE_KEYS.items()),
)
