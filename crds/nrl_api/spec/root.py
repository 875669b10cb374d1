"""What a user asks for: the experiment and the hardware."""

import json
import math
from collections import Counter
from typing import Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator
from pydantic.alias_generators import to_camel

from nrl_api.schema.base import CelRule, FieldError, Json, Strict
from nrl_api.schema.cel import refuse, rules_of
from nrl_api.schema.string_types import Argument, LabelName, LabelValue, RunName, Word
from nrl_api.spec import auxiliary_models as auxiliary
from nrl_api.spec import combinations, entrypoint, pod_sizes
from nrl_api.spec.algorithm import Algorithm
from nrl_api.spec.auxiliary_models import AuxiliaryModel
from nrl_api.spec.buffer import BUFFER_REFUSALS, Buffer
from nrl_api.spec.code import Code
from nrl_api.spec.data import DEFAULT_MAX_TOKENS, Data, EvalSet, Source
from nrl_api.spec.entrypoint import COMMAND_RULE, NEMO_CHECKPOINTS, overrides, require_command
from nrl_api.spec.modes import Evaluation, Mode
from nrl_api.spec.monitors import Monitors
from nrl_api.spec.parallelism import CONTEXT_NEEDS, PARALLELISM_RULES
from nrl_api.spec.pods import STORAGE_PATH, Cluster, EnvFrom, EnvVar, Mount, Workers
from nrl_api.spec.recovery import Best, Checkpoints, Deadlines, ResumeFrom, Retries, Storage
from nrl_api.spec.rewards import Reward, Rewards
from nrl_api.spec.rollout import ROLLOUT_RULES, Rollout
from nrl_api.spec.services import Service
from nrl_api.spec.training import Model, Training, WarmUp
from nrl_api.spec.workflow import Workflow


def _unchanged(field: str) -> str:
    return f"(has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field}))"


_FIXED = ("mode", "model", "data", "algorithm.name", "storage", "resumeFrom")
_FIXED_WHILE_LIVE = (
    *("algorithm", "rewards", "training", "rollout", "cluster.head", "cluster.trainer", "checkpoints", "deadlines"),
    *("env", "envFrom", "mounts", "fsGroup", "image", "code", "entrypoint", "framework", "debug"),
    *("warmUp", "workflow", "evaluation", "buffer", "monitors", "project"),
    *("auxiliaryModels", "cluster.rewards", "cluster.auxiliary"),
    *("profile", "queue", "priority", "services", "cluster.topology", "cluster.computeDomain"),
)
_ROLLOUT_PODS_UNCHANGED = " && ".join(
    _unchanged(f"cluster.rollout.{to_camel(name)}") for name in Workers.model_fields if name != "replicas"
)
# What a live run takes up without a restart, in the form of pydantic's `exclude`.
LIVE_FIELDS: Json = {
    **dict.fromkeys(("suspend", "retries", "ttl_seconds_after_finished", "keep_cluster_seconds"), True),
    "cluster": {"rollout": {"replicas"}},
}
_TRAINER_DEFAULTS = {
    "mode": "train",
    "debug": False,
    **{
        part.__name__.lower(): part().document()
        for part in (Algorithm, Training, Rollout, Checkpoints, Evaluation, Buffer)
    },
}
_REFUSALS = (
    *entrypoint.refusals(_TRAINER_DEFAULTS),
    *combinations.refusals(_TRAINER_DEFAULTS),
    *auxiliary.REFUSALS,
    *BUFFER_REFUSALS,
)
_UNIQUE = {"env": "name", "mounts": "mountPath", "services": "name"}
MAX_BYTES = 200_000  # The preflight pod gets the spec in an annotation, and those hold 256 KiB.


class Spec(Strict):
    mode: Mode = Field(
        default="train",
        description="`evaluate` only measures `data.eval`. `generate` only fills the buffer, and `learn` only trains "
        "from it.",
    )
    model: Model | None = Field(default=None, description="The model to train. Required without `entrypoint`.")
    algorithm: Algorithm = Field(default_factory=Algorithm, description="How rows and rewards become updates.")
    data: Data | None = Field(default=None, description="What to train on. Required without `entrypoint`.")
    rewards: Rewards | None = Field(
        default=None, description="A reply's reward is their weighted sum. Required for RL."
    )
    auxiliary_models: list[AuxiliaryModel] | None = Field(
        default=None,
        min_length=1,
        max_length=auxiliary.MOST_MODELS,
        description="Frozen models that a judge or your rewards ask.",
    )
    workflow: Workflow | None = Field(default=None, description="A program of several turns, in place of one reply.")
    warm_up: WarmUp | None = Field(default=None, description="SFT before the algorithm, in the same run.")
    evaluation: Evaluation = Field(default_factory=Evaluation, description="When `data.eval` is measured.")
    buffer: Buffer = Field(default_factory=Buffer, description="Where scored replies go.")
    project: LabelValue | None = Field(
        default=None, min_length=1, description="Groups runs in the monitors, and in `kubectl nrl list --project`."
    )
    monitors: Monitors | None = Field(default=None, description="Where the curves go besides the run directory.")
    entrypoint: list[Argument] | None = Field(
        default=None,
        min_length=1,
        max_length=256,
        description="A Ray program of your own, in place of our trainer: the command and its arguments, with no shell.",
    )
    framework: Literal["nemo-rl"] | None = Field(
        default=None, description="What `entrypoint` is, so that it is told of the cluster and its output is read."
    )
    code: Code | None = Field(default=None, description="Your own code, and the packages that it needs.")
    training: Training = Field(default_factory=Training, description="The optimizer and the length of the run.")
    rollout: Rollout = Field(default_factory=Rollout, description="How replies are sampled.")
    cluster: Cluster = Field(default_factory=Cluster, description="The hardware.")
    checkpoints: Checkpoints = Field(default_factory=Checkpoints, description="When to save.")
    storage: Storage | None = Field(default=None, description="Where the run directory is. Unset: the profile's.")
    resume_from: ResumeFrom | None = Field(default=None, description="Begins with a checkpoint of another run.")
    retries: Retries = Field(default_factory=Retries, description="How often the run restarts after a failure.")
    deadlines: Deadlines = Field(default_factory=Deadlines, description="How long things may take.")
    ttl_seconds_after_finished: int | None = Field(
        default=None, ge=0, le=10**9, description="Deletes the RLRun this long after it ends. Its run directory stays."
    )
    keep_cluster_seconds: int | None = Field(
        default=None,
        ge=1,
        le=86400,
        description="The pods stay for this long after the run ends, with their GPUs, for `launch --replace`.",
    )
    debug: bool = Field(
        default=False, description="`breakpoint()` and uncaught exceptions pause until `kubectl nrl debug` attaches."
    )
    env: list[EnvVar] | None = Field(default=None, max_length=64, description="Variables for the loop and all workers.")
    env_from: list[EnvFrom] | None = Field(
        default=None, max_length=16, description="Secrets and ConfigMaps to take variables from."
    )
    mounts: list[Mount] | None = Field(default=None, max_length=16, description="More volumes for every pod.")
    fs_group: int | None = Field(
        default=None,
        ge=1,
        le=2**31 - 1,
        description="Kubernetes gives every file of the pods' writable claims to this group, and lets it write. "
        "It is for a new volume that root owns, and not for a share that others use. Unset: the profile's, or none.",
    )
    image: Word | None = Field(
        default=None, description="The trainer's image. Unset: the chart's, CUDA or CPU as the run needs."
    )
    profile: RunName | None = Field(default=None, description="The site's RLProfile. Unset: `default`, if it exists.")
    queue: LabelName | None = Field(
        default=None, description="Kueue's LocalQueue, or a queue of Volcano, KAI or YuniKorn. Unset: the profile's."
    )
    priority: LabelName | None = Field(
        default=None,
        description="A WorkloadPriorityClass in a queue of Kueue, and otherwise a PriorityClass. Unset: the profile's.",
    )
    services: list[Service] | None = Field(
        default=None, min_length=1, max_length=8, description="Servers that are ready before the job, and go with it."
    )
    suspend: bool = Field(default=False, description="True saves a checkpoint and frees the pods; false resumes.")

    rules = (
        *PARALLELISM_RULES,
        *ROLLOUT_RULES,
        COMMAND_RULE,
        *rules_of(_REFUSALS),
        *(
            CelRule(
                f"!has(self.{field}) || self.{field}.all(a, self.{field}.exists_one(b, a.{key} == b.{key}))",
                f"each {key} may be given once",
                field,
            )
            for field, key in _UNIQUE.items()
        ),
        *(CelRule(_unchanged(field), "cannot change; launch a new run", field) for field in _FIXED),
        *(
            CelRule(f"{_unchanged(field)} || oldSelf.suspend", "can change only while the run is stopped", field)
            for field in _FIXED_WHILE_LIVE
        ),
        CelRule(
            "oldSelf.suspend || has(self.cluster.rollout) == has(oldSelf.cluster.rollout)",
            "can be added or removed only while the run is stopped",
            "cluster.rollout",
        ),
        CelRule(
            "oldSelf.suspend || !has(self.cluster.rollout) || !has(oldSelf.cluster.rollout)"
            f" || ({_ROLLOUT_PODS_UNCHANGED})",
            "all but replicas can change only while the run is stopped",
            "cluster.rollout",
        ),
    )

    @model_serializer(mode="wrap")
    def _only_what_applies(self, dump: SerializerFunctionWrapHandler) -> Json:
        document: Json = dump(self)
        if self.mode == "learn" and "group_size" not in self.algorithm.model_fields_set:
            document.get("algorithm", {}).pop("groupSize", None)
        return document

    @model_validator(mode="after")
    def _fill_training_defaults(self) -> Self:
        vars(self)["training"] = self.training.with_defaults_for(self.model)
        return self

    @model_validator(mode="after")
    def _no_repeats(self) -> Self:
        document = self.document()
        for field, key in _UNIQUE.items():
            for value, count in Counter(item[key] for item in document.get(field, [])).items():
                if count > 1:
                    raise FieldError(field, f"the {key} {value} is given {count} times")
        return self

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        require_command(self.entrypoint)
        document = self.document()
        refuse(_REFUSALS, document if "data" in self.model_fields_set else document | {"data": None})
        return self

    @property
    def reward_lists(self) -> dict[str, list[Reward]]:
        """By their fields under `spec`: `rewards`, and those of sources and evaluation sets that have their own."""
        sets = self.data.sets.items() if self.data else ()
        lists = {f"data.{field}.rewards": each.rewards for field, each in sets if isinstance(each, Source | EvalSet)}
        return {field: some for field, some in ({"rewards": self.rewards} | lists).items() if some}

    @property
    def functions(self) -> dict[str, str]:
        """Each `module:function` that it names, by its field under `spec`."""
        lists = self.reward_lists.items()
        named = {f"{field}[{at}].name": each.name for field, some in lists for at, each in enumerate(some)}
        named |= {f"algorithm.{field}": name for field, name in self.algorithm.functions.items()}
        named |= {"workflow.name": self.workflow.name} if self.workflow else {}
        return {field: name for field, name in named.items() if ":" in name}

    def oversized_pods(self) -> list[str]:
        """Returns the refusal of a spec whose pods would be too large together, if this is one."""
        volumes = [*(self.env_from or ()), *(self.mounts or ())]
        return pod_sizes.obstacles(self.cluster, self.services or (), self.env or (), volumes)

    def cluster_errors(self) -> list[str]:
        """Why a valid spec still cannot start on a cluster."""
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
        claims = [each.mount_path for each in self.mounts or () if each.persistent_volume_claim]
        return self.buffer.cluster_errors([*claims, STORAGE_PATH] if self.storage.claim_name else claims)


class TrainingSpec(Spec):
    """Of a run of our trainer."""

    model: Model
    data: Data = Field(default_factory=Data)

    @model_validator(mode="after")
    def _fits_the_hardware(self) -> Self:
        self.training.parallelism.require_fit(self.cluster.trainer)
        splits_samples = self.training.backend == "megatron" and self.training.parallelism.context > 1
        if splits_samples and (not self.cluster.trainer.gpus or self.model.dtype == "float32"):
            raise FieldError("training.parallelism.context", CONTEXT_NEEDS)
        self.rollout.require_fit(self.cluster)
        ranks = self.data_parallel_size
        size = self.algorithm.samples_per_row
        if self.training.batch_size * size < ranks:
            raise FieldError(
                "training.batchSize",
                f"{self.training.batch_size} prompts × {size} replies cannot be split among {ranks} data-parallel "
                f"ranks; batchSize may be {math.ceil(ranks / size)} or more",
            )
        samples = self.training.batch_size * size
        self.algorithm.limit_mini_batches(samples)
        if self.algorithm.updates.mini_batches > samples:
            raise FieldError("algorithm.updates.miniBatches", f"may be at most the {samples} replies of a step")
        return self

    @property
    def learns(self) -> bool:
        return self.mode in ("train", "learn")

    @property
    def best_checkpoint(self) -> Best:
        """What makes a checkpoint the best."""
        return self.checkpoints.best or Best.for_algorithm(self.algorithm.name)

    @property
    def has_engines(self) -> bool:
        return self.algorithm.is_online and (self.mode != "learn" or bool(self.data.eval))

    @property
    def has_train_workers(self) -> bool:
        """Only they read checkpoints."""
        return self.learns or not self.algorithm.is_online or bool(self.resume_from or self.evaluation.run)

    @property
    def max_episode_tokens(self) -> int:
        """The most tokens of a prompt together with all that is sampled or given after it."""
        if self.workflow or not self.algorithm.is_online:
            return self.data.max_tokens
        one_turn = self.data.max_prompt_tokens + self.rollout.max_new_tokens
        # The API server fills in the default, which must not cut short a `maxNewTokens` that the user did give.
        return one_turn if self.data.max_tokens == DEFAULT_MAX_TOKENS else min(one_turn, self.data.max_tokens)

    @property
    def data_parallel_size(self) -> int:
        """The shares into which a batch is split."""
        return self.cluster.trainer.ranks // self.training.parallelism.ranks_per_sample


def spec_model_for(document: object) -> type[Spec]:
    """The model to check a spec with."""
    return Spec if isinstance(document, dict) and document.get("entrypoint") is not None else TrainingSpec
