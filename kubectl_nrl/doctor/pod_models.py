"""The parts of pods and nodes that decide where a pod may run, with the scheduler's rules for them.

Resource amounts are integers in thousandths, as `quantity.parse` gives them.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from kubectl_nrl.cluster.kubectl import Object
from nrl_api import names
from nrl_api.schema import quantity
from nrl_api.schema.base import Record

ResourceList = dict[str, Annotated[int, BeforeValidator(quantity.parse)]]
# These mark a node that is out of service for now. The other taints say whom a node is for.
_TEMPORARY_TAINT_PREFIX = "node.kubernetes.io/"


class ResourceRequirements(Record):
    """The `resources` of a container or a pod."""

    requests: ResourceList = Field(default_factory=dict)
    limits: ResourceList = Field(default_factory=dict)

    def effective(self, kind: Literal["requests", "limits"]) -> Counter[str]:
        """Returns the requests or the limits. A limit without a request is the request too."""
        if kind == "requests":
            return Counter(self.limits | self.requests)
        return Counter(self.limits)


class Container(Record):
    """A container. An init container whose `restart_policy` is Always is a sidecar."""

    resources: ResourceRequirements = Field(default_factory=ResourceRequirements)
    restart_policy: str | None = None


class Taint(Record):
    """A node's taint, which prints as `kubectl taint` takes it."""

    key: str
    value: str = ""
    effect: str

    def __str__(self) -> str:
        value = f"={self.value}" if self.value else ""
        return f"{self.key}{value}:{self.effect}"


class PodToleration(Record):
    """A pod's toleration. An empty key or effect matches any."""

    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        value_matches = self.operator == "Exists" or self.value == taint.value
        return self.key in ("", taint.key) and self.effect in ("", taint.effect) and value_matches


class SelectorRequirement(Record):
    """One expression of a node selector, or of a ResourceQuota's scope selector."""

    key: str
    operator: str
    values: list[str] = Field(default_factory=list)

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt":
                return self._matches_number(value or "")
        return False

    def _matches_number(self, value: str) -> bool:
        if len(self.values) != 1 or not _is_integer(value) or not _is_integer(self.values[0]):
            return False
        bound = int(self.values[0])
        return int(value) > bound if self.operator == "Gt" else int(value) < bound


class NodeSelectorTerm(Record):
    """Requirements that a node must all meet. An empty term matches no node."""

    match_expressions: list[SelectorRequirement] = Field(default_factory=list)
    match_fields: list[SelectorRequirement] = Field(default_factory=list)

    def matches(self, node: "Node") -> bool:
        results = [requirement.matches(node.labels) for requirement in self.match_expressions]
        results += [requirement.matches({"metadata.name": node.name}) for requirement in self.match_fields]
        return bool(results) and all(results)


class NodeSelector(Record):
    """Terms of which a node must match one."""

    node_selector_terms: list[NodeSelectorTerm]


class NodeAffinity(Record):
    """The required part of a pod's node affinity. Preferences never keep a pod from starting."""

    required: NodeSelector | None = Field(default=None, alias="requiredDuringSchedulingIgnoredDuringExecution")


class Affinity(Record):
    """A pod's affinity for nodes. Affinity between pods is not modelled."""

    node_affinity: NodeAffinity = Field(default_factory=NodeAffinity)


class ClaimVolumeSource(Record):
    """A pod's use of a PersistentVolumeClaim."""

    claim_name: str
    read_only: bool = False


class Volume(Record):
    """A pod's volume. Only claims constrain where the pod may run."""

    persistent_volume_claim: ClaimVolumeSource | None = None


class PodSpec(Record):
    """The fields of a pod's spec that the scheduler and ResourceQuotas look at."""

    containers: list[Container]
    init_containers: list[Container] = Field(default_factory=list)
    resources: ResourceRequirements = Field(default_factory=ResourceRequirements)
    overhead: ResourceList = Field(default_factory=dict)
    node_name: str | None = None
    node_selector: dict[str, str] = Field(default_factory=dict)
    affinity: Affinity = Field(default_factory=Affinity)
    tolerations: list[PodToleration] = Field(default_factory=list)
    volumes: list[Volume] = Field(default_factory=list)
    priority_class_name: str | None = None
    active_deadline_seconds: int | None = None

    def total(self, kind: Literal["requests", "limits"]) -> Counter[str]:
        """Returns the pod's effective requests or limits, as Kubernetes computes them.

        Init containers run one at a time, each beside the sidecars that began before it.
        """
        sidecars = Counter[str]()
        init_peak = Counter[str]()
        for container in self.init_containers:
            if container.restart_policy == "Always":
                sidecars += container.resources.effective(kind)
            else:
                init_peak |= sidecars + container.resources.effective(kind)
        running = sum((container.resources.effective(kind) for container in self.containers), sidecars)
        peak = init_peak | running
        pod_level = self.resources.limits if kind == "limits" else self.resources.requests
        return Counter({**peak, **pod_level}) + Counter(self.overhead)

    @cached_property
    def requests(self) -> Counter[str]:
        """What the pod takes of a node's `allocatable`, including one of its `pods`."""
        return self.total("requests") + Counter(pods=quantity.ONE)

    def has_affinity_for(self, node: "Node") -> bool:
        required = self.affinity.node_affinity.required
        return not required or any(term.matches(node) for term in required.node_selector_terms)

    def untolerated_taints(self, node: "Node") -> list[Taint]:
        return [taint for taint in node.taints if not self._tolerates(taint)]

    def _tolerates(self, taint: Taint) -> bool:
        return any(toleration.tolerates(taint) for toleration in self.tolerations)


def section_of(role: str) -> str:
    """Returns the path of the manifest's section that describes a role's pods."""
    if role == names.SANDBOX_ROLE:
        return "spec.sandbox"
    return f"spec.cluster.{role}" if role in names.ROLES else "spec.services"


@dataclass(frozen=True)
class PodSet:
    """The identical pods of one role."""

    role: str
    replicas: int
    pod: PodSpec

    @property
    def section(self) -> str:
        return section_of(self.role)


@dataclass(frozen=True)
class Node:
    """A node, as far as scheduling is concerned."""

    name: str
    labels: dict[str, str]
    taints: list[Taint]  # Only the permanent ones that keep pods away.
    allocatable: Counter[str]
    in_service: bool  # It is ready, is not cordoned, and has no temporary taint.

    @classmethod
    def from_object(cls, node: Object) -> Self:
        spec = node.get("spec", {})
        status = node.get("status", {})
        taints = [
            Taint.model_validate(taint) for taint in spec.get("taints", ()) if taint["effect"] != "PreferNoSchedule"
        ]
        permanent_taints = [taint for taint in taints if not taint.key.startswith(_TEMPORARY_TAINT_PREFIX)]
        conditions = status.get("conditions", ())
        ready = any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)
        allocatable = {resource: quantity.parse(amount) for resource, amount in status.get("allocatable", {}).items()}
        return cls(
            name=node["metadata"]["name"],
            labels=node["metadata"].get("labels", {}),
            taints=permanent_taints,
            allocatable=Counter(allocatable),
            in_service=ready and not spec.get("unschedulable") and permanent_taints == taints,
        )


def _is_integer(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d{1,19}", text) is not None
