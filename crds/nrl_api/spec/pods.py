"""The parts of the spec that shape pods: hardware, environment and volumes."""

import re
from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from nrl_api.errors import divisors, either
from nrl_api.schema import quantity
from nrl_api.schema.base import CelRule, FieldError, Json, Strict, one_of
from nrl_api.schema.string_types import (
    AbsolutePath,
    Cores,
    EnvName,
    LabelKey,
    Labels,
    LabelValue,
    ObjectName,
    ShortName,
    Size,
    Text,
)

STORAGE_PATH = "/workspace"
CONTROL_PATH = "/nrl"
RAY_PATH = "/tmp/ray"
READ_ONLY_CACHE_VARIABLE = "NRL_READ_ONLY_HUB_CACHE"
UNWRITABLE_VOLUME_HINT = (
    "let the run's user or group (1000 by default) write there, or, for a volume that only runs use, "
    "set spec.fsGroup: 1000, which gives all of its files to that group"
)
GPU_TYPE_LABEL = "nvidia.com/gpu.product"
_RESERVED_PATHS = f"^({STORAGE_PATH}/*|({CONTROL_PATH}|{RAY_PATH})(/.*)?)$"
_TOLERATION_FORM = "give a key, or operator: Exists; and with Exists, give no value"
_RESERVED_VARIABLES = ["RAY_AUTH_MODE", "RAY_AUTH_TOKEN"]


def escape_for_kubelet(text: str) -> str:
    """The kubelet expands `$(NAME)` in variables, commands and arguments, and turns `$$` into `$`."""
    return text.replace("$", "$$")


class ObjectRef(Strict):
    name: ObjectName = Field(description="Its name, in the run's namespace.")
    optional: bool | None = Field(default=None, description="Start even if it is missing.")


class KeySource(ObjectRef):
    key: Text = Field(description="The key to read.")


class FieldSource(Strict):
    field_path: Text = Field(description="A field of the pod, such as `spec.nodeName`.")


class ValueSource(Strict):
    secret_key_ref: KeySource | None = Field(default=None, description="A key of a Secret.")
    config_map_key_ref: KeySource | None = Field(default=None, description="A key of a ConfigMap.")
    field_ref: FieldSource | None = Field(default=None, description="A field of the pod.")

    rules = (one_of("secret_key_ref", "config_map_key_ref", "field_ref"),)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("secret_key_ref", "config_map_key_ref", "field_ref")
        return self


class EnvVar(Strict):
    name: EnvName = Field(description="The variable's name.")
    value: str | None = Field(
        default=None, max_length=32768, description="Its value, as written: `$(NAME)` is not expanded."
    )
    value_from: ValueSource | None = Field(default=None, description="Where to read its value instead.")

    rules = (
        CelRule("!(has(self.value) && has(self.valueFrom))", "give value or valueFrom, not both"),
        CelRule(f"!(self.name in {_RESERVED_VARIABLES})", "the operator sets this variable", "name"),
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.value is not None and self.value_from:
            raise ValueError("give value or valueFrom, not both")
        if self.name in _RESERVED_VARIABLES:
            raise FieldError("name", f"the operator sets {self.name}; remove it")
        return self

    def for_container(self) -> Json:
        """Returns the variable as a pod's spec must have it, for the process to get the value as written."""
        return self.document() | ({"value": escape_for_kubelet(self.value)} if self.value else {})


class EnvFrom(Strict):
    secret_ref: ObjectRef | None = Field(default=None, description="A Secret whose keys become variables.")
    config_map_ref: ObjectRef | None = Field(default=None, description="A ConfigMap whose keys become variables.")
    prefix: EnvName | None = Field(default=None, description="Put before each key.")

    rules = (one_of("secret_ref", "config_map_ref"),)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("secret_ref", "config_map_ref")
        return self


class Claim(Strict):
    claim_name: ObjectName = Field(description="A PersistentVolumeClaim in the run's namespace.")


class SecretVolume(Strict):
    secret_name: ObjectName = Field(description="A Secret in the run's namespace.")
    optional: bool | None = Field(default=None, description="Start even if it is missing.")


class Scratch(Strict):
    medium: Literal["Memory"] | None = Field(default=None, description="`Memory` for a RAM disk.")
    size_limit: Size | None = Field(default=None, description="The most that it may hold.")


class Mount(Strict):
    mount_path: AbsolutePath = Field(description="Where the volume appears.")
    name: ShortName | None = Field(default=None, description="Added to the name of the volume in the pod.")
    sub_path: Text | None = Field(default=None, description="Mount only this path of the volume.")
    read_only: bool | None = Field(default=None, description="Refuse writes.")
    persistent_volume_claim: Claim | None = Field(default=None, description="Mount a claim.")
    config_map: ObjectRef | None = Field(default=None, description="Mount a ConfigMap, a file for each key.")
    secret: SecretVolume | None = Field(default=None, description="Mount a Secret, a file for each key.")
    empty_dir: Scratch | None = Field(default=None, description="Mount scratch space that goes with the pod.")

    rules = (
        one_of("persistent_volume_claim", "config_map", "secret", "empty_dir"),
        CelRule(f"!self.mountPath.matches('{_RESERVED_PATHS}')", "the operator mounts this path", "mountPath"),
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("persistent_volume_claim", "config_map", "secret", "empty_dir")
        if re.match(_RESERVED_PATHS, self.mount_path):
            raise FieldError("mountPath", f"the operator mounts {self.mount_path}; choose another path")
        return self


class Toleration(Strict):
    key: Text | None = Field(default=None, description="The taint's key. Unset, with `Exists`, it matches all.")
    operator: Literal["Equal", "Exists"] | None = Field(default=None, description="How to match. Unset means `Equal`.")
    value: LabelValue | None = Field(default=None, description="The taint's value, for `Equal`.")
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = Field(
        default=None, description="The effect to tolerate. Unset means all."
    )
    toleration_seconds: int | None = Field(default=None, description="How long to stay under a `NoExecute` taint.")

    rules = (
        CelRule(
            "has(self.operator) && self.operator == 'Exists' ? !has(self.value) || self.value == '' : has(self.key)",
            _TOLERATION_FORM,
        ),
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.value if self.operator == "Exists" else not self.key:
            raise ValueError(_TOLERATION_FORM)
        return self


class PodTemplate(Strict):
    metadata: dict[str, JsonValue] | None = Field(default=None, description="Labels and annotations for the pods.")
    spec: dict[str, JsonValue] | None = Field(default=None, description="Any fields of a pod's spec.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        containers = (self.spec or {}).get("containers")
        for container in containers if isinstance(containers, list) else ():
            if (
                isinstance(container, dict)
                and container.get("name") not in ("ray", "reporter", "service")
                and "image" not in container
            ):
                raise FieldError("spec.containers", "a new container needs an image; the Ray container is named ray")
        return self


class Placement(Strict):
    node_selector: Labels | None = Field(default=None, max_length=32, description="Labels that the node must have.")
    tolerations: list[Toleration] | None = Field(default=None, max_length=32, description="Taints to tolerate.")
    pod_template: PodTemplate | None = Field(
        default=None,
        description="A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.",
    )


class Pods(Placement):
    cpu: Cores | None = Field(
        default=None,
        description="Cores requested for each pod, and the threads that it computes with. "
        "Unset: 1 a GPU, 1 without GPUs, and 250m for the head.",
    )
    memory: Size | None = Field(
        default=None,
        description="Memory requested for each pod, and its limit. "
        "Unset: no limit, and a request of `status.memoryEstimate`. Where that has no figure, "
        "8Gi a GPU, 4Gi without GPUs, and 2Gi for the head.",
    )

    @property
    def cores(self) -> float:
        """1 if `cpu` is unset."""
        return quantity.parse(self.cpu or 1) / quantity.ONE


class Replicas(Pods):
    replicas: int = Field(default=1, ge=1, le=1024, description="The number of pods.")


class Workers(Replicas):
    gpus: int = Field(default=0, ge=0, le=64, description="GPUs in each pod. With none, a pod is one rank, on CPUs.")
    gpu_type: LabelValue | None = Field(
        default=None,
        min_length=1,
        description="Use only nodes with this value of the profile's `gpuTypeLabel`, or of `nvidia.com/gpu.product`.",
    )
    resource_claims: list[ObjectName] | None = Field(
        default=None, max_length=8, description="ResourceClaimTemplates. Each pod gets a claim of its own from each."
    )

    rules = (
        CelRule("!has(self.gpuType) || self.gpus > 0", "needs gpus of 1 or more", "gpuType"),
        CelRule(
            f"!has(self.gpuType) || !has(self.nodeSelector) || !('{GPU_TYPE_LABEL}' in self.nodeSelector)",
            f"nodeSelector sets {GPU_TYPE_LABEL} too",
            "gpuType",
        ),
    )

    @property
    def ranks_per_pod(self) -> int:
        return self.gpus or 1

    @property
    def ranks(self) -> int:
        return self.replicas * self.ranks_per_pod

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.gpu_type and not self.gpus:
            raise FieldError("gpuType", "needs gpus of 1 or more")
        if self.gpu_type and GPU_TYPE_LABEL in (self.node_selector or {}):
            raise FieldError("gpuType", f"nodeSelector sets {GPU_TYPE_LABEL} too; keep one of them")
        return self


class Topology(Strict):
    key: LabelKey | None = Field(
        default=None, description="The node label that names a rack or an NVLink domain. Unset: the profile's."
    )
    segment: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Each run of so many trainer pods, in the order of their ranks, stays in one. "
        "Unset: all trainer, rollout and auxiliary pods do.",
    )


class Cluster(Strict):
    head: Pods = Field(default_factory=Pods, description="The pod of Ray's head and the loop. No GPUs.")
    trainer: Workers = Field(default_factory=Workers, description="The pods that learn.")
    rollout: Workers | None = Field(
        default=None, description="The pods that generate. Unset, the engines share the trainer's devices."
    )
    rewards: Replicas | None = Field(
        default=None,
        description="The pods that score, with a process for each whole core. No GPUs. Unset, the head pod scores.",
    )
    auxiliary: Workers | None = Field(
        default=None, description="The pods that serve `auxiliaryModels`. Unset, without GPUs, a trainer pod does."
    )
    topology: Topology | None = Field(default=None, description="Keeps workers close to each other.")
    compute_domain: bool | None = Field(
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
        if self.topology and self.topology.segment and (replicas := self.trainer.replicas) % self.topology.segment:
            problem = f"must divide the trainer's {replicas} replicas; it may be {either(divisors(replicas))}"
            raise FieldError("topology.segment", problem)
        if self.compute_domain and not self.gpus:
            raise FieldError("computeDomain", "needs pods with GPUs")
        return self

    @property
    def segments(self) -> int:
        return self.trainer.replicas // self.topology.segment if self.topology and self.topology.segment else 1

    @property
    def workers(self) -> dict[str, Workers]:
        """By their roles."""
        rewards = Workers.model_validate(self.rewards.document()) if self.rewards else None
        groups = {"trainer": self.trainer, "rollout": self.rollout, "rewards": rewards, "auxiliary": self.auxiliary}
        return {role: group for role, group in groups.items() if group}

    @property
    def gpus(self) -> int:
        return sum(group.replicas * group.gpus for group in self.workers.values())
