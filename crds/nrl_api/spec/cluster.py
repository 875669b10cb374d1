"""`spec.cluster`: the pods of each role, and how the operator may change their hardware."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nrl_api.errors import divisors, either
from nrl_api.schema.base import CelRule, FieldError, Strict
from nrl_api.schema.markers import Changes, Needs, ReadBy
from nrl_api.schema.string_types import Cores, LabelKey, Labels, LabelValue, Size
from nrl_api.spec.pods import GPU_TYPE_LABEL, Placement, Pods, Replicas, Toleration, Workers

DEFAULT_WAIT_SECONDS = 600
_NEEDS_ALTERNATIVES = "needs alternatives"
_NEEDS_MAXIMUM = "needs maxReplicas"
_BELOW_REPLICAS = "may not be less than replicas"


class Alternative(Strict):
    """Other hardware for the trainer. Each field that it gives replaces that of `cluster.trainer`."""

    replicas: int | None = Field(default=None, ge=1, le=1024, description="The number of pods.")
    gpus: int | None = Field(default=None, ge=1, le=64, description="The number of GPUs in each pod.")
    gpu_type: LabelValue | None = Field(default=None, min_length=1, description="The type of the GPUs.")
    cpu: Cores | None = Field(default=None, description="The cores that each pod requests.")
    memory: Size | None = Field(default=None, description="The memory that each pod requests, and its limit.")
    node_selector: Labels | None = Field(default=None, max_length=32, description="The labels that the node must have.")
    tolerations: list[Toleration] | None = Field(
        default=None, max_length=32, description="The taints that the pods tolerate."
    )


class TrainerPods(Workers):
    """The trainer's pods, with other hardware to take if theirs does not come."""

    alternatives: Annotated[list[Alternative] | None, Needs.CLUSTER] = Field(
        default=None,
        min_length=1,
        max_length=8,
        description="Other hardware to ask for, in this order, when the pods get no nodes within `waitSeconds`. After "
        "the last, the run asks for its first choice again.",
    )
    wait_seconds: Annotated[int | None, Needs.CLUSTER] = Field(
        default=None,
        ge=10,
        le=10**6,
        description="How long the pods wait for a queue, a quota or nodes before the run tries the next of "
        f"`alternatives`. Defaults to {DEFAULT_WAIT_SECONDS}.",
    )

    rules = (
        *Workers.rules,
        CelRule("!has(self.waitSeconds) || has(self.alternatives)", _NEEDS_ALTERNATIVES, "waitSeconds"),
    )

    @model_validator(mode="after")
    def _check_alternatives(self) -> Self:
        if self.wait_seconds and not self.alternatives:
            raise FieldError("waitSeconds", _NEEDS_ALTERNATIVES)
        first_choice = self.model_copy(update={"alternatives": None, "wait_seconds": None}).document()
        earlier_choices = [first_choice]
        for index, alternative in enumerate(self.alternatives or ()):
            field = f"alternatives[{index}]"
            choice = self.choice(index)
            if (alternative.gpus or alternative.gpu_type) and not self.gpus:
                raise FieldError(field, "has GPUs, and the first choice has none; the two need different images")
            if choice.gpu_type and GPU_TYPE_LABEL in (choice.node_selector or {}):
                raise FieldError(field, f"has both a gpuType and {GPU_TYPE_LABEL} in nodeSelector; keep one of them")
            if choice.document() in earlier_choices:
                raise FieldError(field, "is the same hardware as an earlier choice; change or remove it")
            earlier_choices.append(choice.document())
        return self

    @property
    def patience_seconds(self) -> int:
        """`waitSeconds`, or its default."""
        return self.wait_seconds or DEFAULT_WAIT_SECONDS

    def choice(self, alternative: int | None) -> Self:
        """Returns the pods with the hardware of that alternative. None is the first choice."""
        # An attempt's index may outlast an edit of the list, until the operator has ended that attempt.
        if alternative is None or not self.alternatives or alternative >= len(self.alternatives):
            return self
        changes = {name: value for name, value in self.alternatives[alternative] if value is not None}
        return self.model_copy(update=changes | {"alternatives": None, "wait_seconds": None})

    def describe(self, alternative: int | None) -> str:
        """Returns a choice in words, as in "its first choice (2 pods of 8 NVIDIA-H100 GPUs)"."""
        choice = self.choice(alternative)
        name = "its first choice" if alternative is None else f"alternatives[{alternative}]"
        pods = f"{choice.replicas} pod{'s' * (choice.replicas > 1)}"
        gpus = " ".join(filter(None, [str(choice.gpus), choice.gpu_type, f"GPU{'s' * (choice.gpus > 1)}"]))
        return f"{name} ({pods} of {gpus})" if choice.gpus else f"{name} ({pods})"


class RolloutPods(Workers):
    """The engines' pods, to which the operator may add more."""

    max_replicas: Annotated[int | None, Needs.CLUSTER, ReadBy.TRAINER] = Field(
        default=None,
        ge=1,
        le=1024,
        description="The operator adds pods up to this number while the trainer waits for rollouts, and removes them "
        "down to `replicas` while the engines wait.",
    )
    extra_pods: Annotated[Placement | None, Needs.CLUSTER] = Field(
        default=None, description="What the pods beyond `replicas` have besides, such as a toleration of spot nodes."
    )

    rules = (
        *Workers.rules,
        CelRule("!has(self.maxReplicas) || self.maxReplicas >= self.replicas", _BELOW_REPLICAS, "maxReplicas"),
        CelRule("!has(self.extraPods) || has(self.maxReplicas)", _NEEDS_MAXIMUM, "extraPods"),
    )

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.max_replicas and self.max_replicas < self.replicas:
            raise FieldError("maxReplicas", _BELOW_REPLICAS)
        if self.extra_pods and not self.max_replicas:
            raise FieldError("extraPods", _NEEDS_MAXIMUM)
        return self


class Topology(Strict):
    """Which pods must share a topology domain, such as a rack."""

    key: LabelKey | None = Field(
        default=None,
        description="The node label that names a topology domain, such as a rack or an NVLink domain. Defaults to "
        "the profile's.",
    )
    segment: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Each segment of this many trainer pods, in the order of their ranks, stays in one domain. "
        "Without it, all trainer, rollout and auxiliary pods do.",
    )


class Cluster(Strict):
    """The run's Ray cluster: its head, and a group of pods for each role."""

    head: Annotated[Pods, Changes.WHILE_STOPPED] = Field(
        default_factory=Pods, description="The pod that runs Ray's head and the driver. It has no GPUs."
    )
    trainer: Annotated[TrainerPods, Changes.WHILE_STOPPED] = Field(
        default_factory=TrainerPods, description="The pods that run the training workers."
    )
    rollout: Annotated[RolloutPods | None, Changes.REPLICAS_LIVE, Needs.ROLLOUTS] = Field(
        default=None,
        description="The pods that run the inference engines. Without them, the engines are colocated on the "
        "trainer's devices.",
    )
    rewards: Annotated[Replicas | None, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default=None,
        description="The pods that compute rewards, with a process for each whole core. They have no GPUs. Without "
        "them, the head pod computes rewards.",
    )
    episodes: Annotated[Replicas | None, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default=None,
        description="The pods that run workflows and their tools, and play environments, with a process for each "
        "whole core. They have no GPUs. A run with a workflow or an environment has one by default.",
    )
    auxiliary: Annotated[Workers | None, Changes.WHILE_STOPPED, ReadBy.TRAINER] = Field(
        default=None,
        description="The pods that serve `auxiliaryModels`. Without them, in a run without GPUs, a trainer pod does.",
    )
    topology: Annotated[Topology | None, Changes.WHILE_STOPPED, Needs.CLUSTER] = Field(
        default=None, description="Keeps workers close to each other."
    )
    compute_domain: Annotated[bool | None, Changes.WHILE_STOPPED, Needs.CLUSTER] = Field(
        default=None, description="Joins the pods with GPUs in a ComputeDomain, for NVLink between nodes."
    )

    rules = (
        CelRule(
            "!has(self.topology) || !has(self.topology.segment) || self.trainer.replicas % self.topology.segment == 0",
            "must divide the trainer's replicas",
            "topology.segment",
        ),
        CelRule(
            "!has(self.computeDomain) || !self.computeDomain || self.trainer.gpus > 0"
            " || (has(self.rollout) && self.rollout.gpus > 0) || (has(self.auxiliary) && self.auxiliary.gpus > 0)",
            "needs pods with GPUs",
            "computeDomain",
        ),
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        replicas = self.trainer.replicas
        segment = self.topology.segment if self.topology else None
        if segment and replicas % segment:
            problem = f"must divide the trainer's {replicas} replicas; it may be {either(divisors(replicas))}"
            raise FieldError("topology.segment", problem)
        for index in range(len(self.trainer.alternatives or ())):
            if segment and self.trainer.choice(index).replicas % segment:
                raise FieldError(f"trainer.alternatives[{index}].replicas", "must be a multiple of topology.segment")
        if self.compute_domain and not self.gpus:
            raise FieldError("computeDomain", "needs pods with GPUs")
        return self

    @property
    def segments(self) -> int:
        """The number of topology segments that the trainer pods form."""
        return self.trainer.replicas // self.topology.segment if self.topology and self.topology.segment else 1

    @property
    def workers(self) -> dict[str, Workers]:
        """The groups of worker pods that need nothing else of the spec, by role. `Spec.workers` has all."""
        rewards = self.rewards.as_workers() if self.rewards else None
        groups: dict[str, Workers | None] = {
            "trainer": self.trainer,
            "rollout": self.rollout,
            "rewards": rewards,
            "auxiliary": self.auxiliary,
        }
        return {role: group for role, group in groups.items() if group}

    @property
    def gpus(self) -> int:
        """The number of GPUs in all pods together."""
        return sum(group.replicas * group.gpus for group in self.workers.values())
