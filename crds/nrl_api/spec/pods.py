"""The parts of the spec that shape pods: hardware, environment and volumes."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from nrl_api.schema import quantity
from nrl_api.schema.base import CelRule, FieldError, Json, Strict, one_of
from nrl_api.schema.markers import Needs
from nrl_api.schema.string_types import (
    AbsolutePath,
    Cores,
    EnvName,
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
    """Escapes `$`. The kubelet expands `$(NAME)` in variables, commands and arguments, and turns `$$` into `$`."""
    return text.replace("$", "$$")


class ObjectRef(Strict):
    """A reference to a Secret or a ConfigMap."""

    name: ObjectName = Field(description="The object's name, in the run's namespace.")
    optional: bool | None = Field(default=None, description="If true, the pod starts even if the object is missing.")


class KeySource(ObjectRef):
    """A reference to one key of a Secret or a ConfigMap."""

    key: Text = Field(description="The key to read.")


class FieldSource(Strict):
    """A reference to a field of the pod."""

    field_path: Text = Field(description="A field of the pod, such as `spec.nodeName`.")


class ValueSource(Strict):
    """Where an environment variable gets its value from."""

    secret_key_ref: KeySource | None = Field(default=None, description="Reads a key of a Secret.")
    config_map_key_ref: KeySource | None = Field(default=None, description="Reads a key of a ConfigMap.")
    field_ref: FieldSource | None = Field(default=None, description="Reads a field of the pod.")

    rules = (one_of("secret_key_ref", "config_map_key_ref", "field_ref"),)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("secret_key_ref", "config_map_key_ref", "field_ref")
        return self


class EnvVar(Strict):
    """An environment variable, as in a Kubernetes container."""

    name: EnvName = Field(description="The variable's name.")
    value: str | None = Field(
        default=None, max_length=32768, description="The variable's value, as written: `$(NAME)` is not expanded."
    )
    value_from: ValueSource | None = Field(
        default=None, description="Reads the value from elsewhere, in place of `value`."
    )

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
        variable = self.document()
        if self.value:
            variable["value"] = escape_for_kubelet(self.value)
        return variable


class EnvFrom(Strict):
    """A Secret or a ConfigMap whose keys all become environment variables."""

    secret_ref: ObjectRef | None = Field(default=None, description="A Secret whose keys become variables.")
    config_map_ref: ObjectRef | None = Field(default=None, description="A ConfigMap whose keys become variables.")
    prefix: EnvName | None = Field(default=None, description="The text to put before each key.")

    rules = (one_of("secret_ref", "config_map_ref"),)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("secret_ref", "config_map_ref")
        return self


class Claim(Strict):
    """A volume that is a PersistentVolumeClaim."""

    claim_name: ObjectName = Field(description="A PersistentVolumeClaim in the run's namespace.")


class SecretVolume(Strict):
    """A volume that is a Secret."""

    secret_name: ObjectName = Field(description="A Secret in the run's namespace.")
    optional: bool | None = Field(default=None, description="If true, the pod starts even if the Secret is missing.")


class Scratch(Strict):
    """An `emptyDir` volume."""

    medium: Literal["Memory"] | None = Field(default=None, description="`Memory` makes the volume a RAM disk.")
    size_limit: Size | None = Field(default=None, description="The most that the volume may hold.")


class Mount(Strict):
    """A volume, together with where it is mounted."""

    mount_path: AbsolutePath = Field(description="The path at which the volume appears.")
    name: ShortName | None = Field(default=None, description="A suffix for the name of the volume in the pod.")
    sub_path: Text | None = Field(default=None, description="Mounts only this path of the volume.")
    read_only: bool | None = Field(default=None, description="If true, the volume refuses writes.")
    persistent_volume_claim: Claim | None = Field(default=None, description="Mounts a PersistentVolumeClaim.")
    config_map: ObjectRef | None = Field(default=None, description="Mounts a ConfigMap, with a file for each key.")
    secret: SecretVolume | None = Field(default=None, description="Mounts a Secret, with a file for each key.")
    empty_dir: Scratch | None = Field(default=None, description="Mounts scratch space that is removed with the pod.")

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
    """A toleration of a taint, as in a Kubernetes pod."""

    key: Text | None = Field(default=None, description="The taint's key. Without one, `Exists` matches all taints.")
    operator: Literal["Equal", "Exists"] | None = Field(
        default=None, description="Says how the taint is matched. Defaults to `Equal`."
    )
    value: LabelValue | None = Field(default=None, description="The taint's value, for `Equal`.")
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = Field(
        default=None, description="The effect to tolerate. Defaults to all."
    )
    toleration_seconds: int | None = Field(
        default=None, description="The pod stays this long under a `NoExecute` taint."
    )

    rules = (
        CelRule(
            "has(self.operator) && self.operator == 'Exists' ? !has(self.value) || self.value == '' : has(self.key)",
            _TOLERATION_FORM,
        ),
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_valid = not self.value if self.operator == "Exists" else bool(self.key)
        if not is_valid:
            raise ValueError(_TOLERATION_FORM)
        return self


class PodTemplate(Strict):
    """A patch to the pods that the operator builds."""

    metadata: dict[str, JsonValue] | None = Field(default=None, description="Labels and annotations for the pods.")
    spec: dict[str, JsonValue] | None = Field(default=None, description="Any fields of a pod's spec.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        containers = (self.spec or {}).get("containers")
        if not isinstance(containers, list):
            return self
        for container in containers:
            if not isinstance(container, dict) or container.get("name") in ("ray", "reporter", "service", "sandbox"):
                continue
            if "image" not in container:
                raise FieldError("spec.containers", "a new container needs an image; the Ray container is named ray")
        return self


class Placement(Strict):
    """The fields that choose a pod's node, and a patch for all else."""

    node_selector: Annotated[Labels | None, Needs.CLUSTER] = Field(
        default=None, max_length=32, description="The labels that the node must have."
    )
    tolerations: Annotated[list[Toleration] | None, Needs.CLUSTER] = Field(
        default=None, max_length=32, description="The taints that the pods tolerate."
    )
    pod_template: Annotated[PodTemplate | None, Needs.CLUSTER] = Field(
        default=None,
        description="A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.",
    )


class Pods(Placement):
    """The resources and the placement of a pod."""

    cpu: Annotated[Cores | None, Needs.CLUSTER] = Field(
        default=None,
        description="The cores that each pod requests, and the threads that it computes with. Defaults to 1 for each "
        "GPU, 1 without GPUs, and 250m for the head and for episodes pods.",
    )
    memory: Annotated[Size | None, Needs.CLUSTER] = Field(
        default=None,
        description="The memory that each pod requests, and its limit. Without it there is no limit, and the pod "
        "requests `status.memoryEstimate`, or lacking that 8Gi for each GPU, 4Gi without GPUs, and 2Gi "
        "for the head and for episodes pods.",
    )

    @property
    def cores(self) -> float:
        """The number of cores that `cpu` requests, which is 1 if it is unset."""
        return quantity.parse(self.cpu or 1) / quantity.ONE


class Replicas(Pods):
    """A group of identical pods without GPUs."""

    replicas: int = Field(default=1, ge=1, le=1024, description="The number of pods.")

    def as_workers(self) -> "Workers":
        return Workers.model_validate(self.document())


class Workers(Replicas):
    """A group of identical pods that may have GPUs."""

    gpus: int = Field(
        default=0, ge=0, le=64, description="The number of GPUs in each pod. With none, a pod is one rank, on CPUs."
    )
    gpu_type: Annotated[LabelValue | None, Needs.CLUSTER] = Field(
        default=None,
        min_length=1,
        description="Uses only nodes with this value of the profile's `gpuTypeLabel`, or of `nvidia.com/gpu.product`.",
    )
    resource_claims: Annotated[list[ObjectName] | None, Needs.CLUSTER] = Field(
        default=None,
        max_length=8,
        description="The names of ResourceClaimTemplates. Each pod gets a claim of its own from each.",
    )

    rules: ClassVar[tuple[CelRule, ...]] = (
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
