"""The RLProfile resource, which holds the settings of a site once for all of its runs."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nrl_api.redaction.secret_names import SECRET_NAME
from nrl_api.rlrun import Metadata
from nrl_api.schema.base import CelRule, FieldError, Json, Strict
from nrl_api.schema.string_types import InnerPath, LabelKey, LabelName, ObjectName, Server, Word
from nrl_api.schema.validation import validate
from nrl_api.spec.pods import GPU_TYPE_LABEL, EnvVar, Placement
from nrl_api.spec.recovery import Storage
from nrl_api.spec.root import Spec

DEFAULT = "default"
MAX_BYTES = 2**15  # Each run's status has a copy.
Scheduler = Literal["kueue", "volcano", "kai", "yunikorn"]
_RUN_DEFAULTS = ("storage", "fs_group", "queue", "priority")
_Counts = dict[str, Annotated[int, Field(ge=1, le=1024)]]
_PASSWORD_IN_URL = re.compile(r"://[^/\s]*@")
_IPC_LOCK_IS_GONE = (
    "is gone, since only root gains from that capability; remove it, and set LimitMEMLOCK=infinity on the nodes"
)
_TWO_USERS = "user names the user too; keep one of them"
_PLAIN_SECRET = "whoever sees a run sees its profile, so a secret needs valueFrom"


def plain_secrets(node: object) -> Iterator[str]:
    """Yields the names of the variables that hold a secret as a plain value, also in pod templates."""
    match node:
        case {"name": str(name), "value": str(value)}:
            if SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value):
                yield name
        case dict():
            for child in node.values():
                yield from plain_secrets(child)
        case list():
            for child in node:
                yield from plain_secrets(child)


def without_removed_fields(stored: Json) -> Json:
    """Returns a profile's spec, as an earlier version stored it, in the form that this version reads."""
    if not isinstance(rdma := stored.get("rdma"), dict):
        return stored
    return stored | {"rdma": {field: value for field, value in rdma.items() if field != "ipcLock"}}


class Rdma(Strict):
    """The RDMA devices that pods with GPUs request."""

    resources: _Counts | None = Field(
        default=None, max_length=16, description="The number of each device that a pod with GPUs requests."
    )
    resources_per_gpu: _Counts | None = Field(
        default=None, max_length=16, description="The number of each device that a pod requests for each of its GPUs."
    )

    @model_validator(mode="before")
    @classmethod
    def _explain_ipc_lock(cls, data: object) -> object:
        if isinstance(data, dict) and "ipcLock" in data:
            raise FieldError("ipcLock", _IPC_LOCK_IS_GONE)
        return data


class ModelCache(Strict):
    """A volume that keeps downloads from the hub for all runs."""

    claim_name: ObjectName = Field(description="The name of a claim that exists in each namespace with runs.")
    sub_path: InnerPath | None = Field(default=None, description="The cache's folder in the claim.")
    read_only: bool = Field(
        default=False,
        description="If true, runs take models from the cache, and download those that it lacks to their own storage.",
    )


class Mirrors(Strict):
    """The servers that stand in for the public ones."""

    hugging_face: Server | None = Field(
        default=None, description="A mirror of the Hugging Face hub, for models and data sets."
    )
    python: Server | None = Field(default=None, description="A package index, for `spec.code.packages`.")


class CaBundle(Strict):
    """A ConfigMap with the certificates that pods trust."""

    config_map: ObjectName = Field(description="The name of a ConfigMap that exists in each namespace with runs.")
    key: Word = Field(default="ca.crt", description="The ConfigMap's key that holds the certificates, in PEM.")


class User(Strict):
    """The user and the group that pods run as."""

    uid: int = Field(ge=1, le=2**31 - 1, description="The user that the pods run as.")
    gid: int = Field(ge=0, le=2**31 - 1, description="The group that the pods run as.")


class ProfileSpec(Placement):
    """The settings that a site gives to each of its runs."""

    image: Word | None = Field(default=None, description="The trainer's image. Defaults to the chart's.")
    cpu_image: Word | None = Field(
        default=None, description="The trainer's image for runs without GPUs. Defaults to `image`."
    )
    image_pull_secrets: list[ObjectName] | None = Field(
        default=None,
        max_length=16,
        description="The names of pull Secrets that exist in each namespace with runs, in addition to the chart's.",
    )
    gpu_pods: Placement | None = Field(default=None, description="Additional placement for the pods with GPUs.")
    gpu_type_label: LabelKey = Field(
        default=GPU_TYPE_LABEL, description="The node label whose value a run's `gpuType` gives."
    )
    rdma: Rdma | None = Field(default=None, description="Gives InfiniBand, RoCE or EFA devices to the pods with GPUs.")
    pod_security: Literal["restricted", "baseline", "privileged"] = Field(
        default="restricted", description="The Pod Security level that a namespace must allow for this profile."
    )
    env: list[EnvVar] | None = Field(
        default=None, max_length=64, description="Environment variables for every run, such as NCCL's settings."
    )
    model_cache: ModelCache | None = Field(
        default=None, description="The volume that keeps downloads from the hub. Defaults to the run's storage."
    )
    request_disk: bool | None = Field(
        default=None,
        description="If true, the pods of a run with an object store request `ephemeral-storage` for their "
        "downloads. By default they do, except in a queue of Kueue.",
    )
    mirrors: Mirrors | None = Field(
        default=None, description="The servers to download from in place of the public ones."
    )
    ca_bundle: CaBundle | None = Field(default=None, description="All certificates to trust, in place of the image's.")
    user: User | None = Field(
        default=None, description="The user and the group that the pods run as. Both default to 1000."
    )
    assigned_user: bool = Field(
        default=False,
        description="If true, pods name no user or group, so that the cluster assigns them, as OpenShift does.",
    )
    fs_group: int | None = Field(default=None, ge=1, le=2**31 - 1, description="The `fsGroup` of runs that name none.")
    service_account_name: ObjectName | None = Field(
        default=None,
        description="The pods' ServiceAccount, for access to cloud storage. They still get no token for Kubernetes.",
    )
    storage: Storage | None = Field(
        default=None, description="The storage of runs that name none. A `uri` gets `/namespaces/NAMESPACE` added."
    )
    queue: LabelName | None = Field(default=None, description="The queue of runs that name none.")
    priority: LabelName | None = Field(default=None, description="The priority of runs that name none.")
    scheduler: Scheduler | None = Field(
        default=None, description="The scheduler that the queues belong to. Without it, the labels of all four are set."
    )
    topology_key: LabelKey | None = Field(
        default=None, description="The node label for a run whose `cluster.topology` has no `key`."
    )
    compute_domain: bool | None = Field(
        default=None, description="The `cluster.computeDomain` of runs with GPUs that do not set it."
    )

    rules = (
        CelRule(
            f"!has(self.env) || self.env.all(v, !has(v.value) || !v.name.matches('{SECRET_NAME.pattern}'))",
            _PLAIN_SECRET,
            "env",
        ),
        CelRule("!(has(self.user) && self.assignedUser)", _TWO_USERS, "assignedUser"),
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.user and self.assigned_user:
            raise FieldError("assignedUser", _TWO_USERS)
        for field, value in self.document().items():
            if name := next(plain_secrets(value), None):
                raise FieldError(field, f"{name}: {_PLAIN_SECRET}")
        if (size := len(self.model_dump_json(by_alias=True, exclude_none=True))) > MAX_BYTES:
            raise ValueError(f"a profile may have {MAX_BYTES} bytes, but this has {size}")
        return self

    def in_namespace(self, namespace: str) -> "ProfileSpec":
        """Gives each namespace a prefix of its own in the object store, so that a policy can keep them apart."""
        if not self.storage or not self.storage.uri:
            return self
        # Not the bare name: a namespace called `runs` or `code` would overlap with what is under the URI itself.
        storage = self.storage.document() | {"uri": f"{self.storage.root}/namespaces/{namespace}"}
        return validate(ProfileSpec, self.document() | {"storage": storage}, lambda _: "the profile's spec.")

    def fill(self, spec: Spec) -> Spec:
        """Returns the run's spec with this profile's values wherever the run has none of its own."""
        cluster = spec.cluster
        topology = spec.cluster.topology
        if topology and not topology.key:
            cluster = cluster.model_copy(update={"topology": topology.model_copy(update={"key": self.topology_key})})
        if cluster.compute_domain is None and cluster.gpus:
            cluster = cluster.model_copy(update={"compute_domain": self.compute_domain})
        filled = {field: getattr(spec, field) or getattr(self, field) for field in _RUN_DEFAULTS}
        return spec.model_copy(update=filled | {"cluster": cluster})


class RLProfile(Strict):
    """A profile, as a manifest gives it."""

    api_version: Literal["nrl.dev/v1alpha1"]
    kind: Literal["RLProfile"]
    metadata: Metadata
    spec: ProfileSpec = Field(description="The settings that every run with this profile gets.")
