"""The parts of pods and nodes that decide where a pod may go, with the scheduler's rules for them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from kubectl_nrl.cluster.kubectl import Object
from nrl_api.schema import quantity
from nrl_api.schema.base import Record

Amounts = dict[str, Annotated[int, BeforeValidator(quantity.parse)]]
# Of a node that is out of service for now. The other taints say whom a node is for.
_PASSING_TAINTS = "node.kubernetes.io/"


class Resources(Record):
    requests: Amounts = Field(default_factory=dict)
    limits: Amounts = Field(default_factory=dict)

    def of(self, kind: Literal["requests", "limits"]) -> Counter[str]:
        """A limit without a request is the request too."""
        return Counter(self.limits | self.requests if kind == "requests" else self.limits)


class Container(Record):
    resources: Resources = Field(default_factory=Resources)
    restart_policy: str | None = None


class Taint(Record):
    key: str
    value: str = ""
    effect: str

    def __str__(self) -> str:
        return f"{self.key}{f'={self.value}' if self.value else ''}:{self.effect}"


class PodToleration(Record):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        same_value = self.operator == "Exists" or self.value == taint.value
        return self.key in ("", taint.key) and self.effect in ("", taint.effect) and same_value


class Requirement(Record):
    key: str
    operator: str
    values: list[str] = Field(default_factory=list)

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("Gt", "Lt"):
            pair = [value or "", *self.values]
            if len(pair) != 2 or not all(re.fullmatch(r"[-+]?\d{1,19}", each) for each in pair):
                return False
            return int(pair[0]) > int(pair[1]) if self.operator == "Gt" else int(pair[0]) < int(pair[1])
        listed = value in self.values
        there = value is not None
        return {"In": listed, "NotIn": not listed, "Exists": there, "DoesNotExist": not there}.get(self.operator, False)


class Term(Record):
    match_expressions: list[Requirement] = Field(default_factory=list)
    match_fields: list[Requirement] = Field(default_factory=list)

    def matches(self, node: "Node") -> bool:
        """An empty term matches no node."""
        results = [
            *(each.holds(node.labels) for each in self.match_expressions),
            *(each.holds({"metadata.name": node.name}) for each in self.match_fields),
        ]
        return bool(results) and all(results)


class Terms(Record):
    node_selector_terms: list[Term]


class NodeAffinity(Record):
    required: Terms | None = Field(default=None, alias="requiredDuringSchedulingIgnoredDuringExecution")


class Affinity(Record):
    node_affinity: NodeAffinity = Field(default_factory=NodeAffinity)


class ClaimUse(Record):
    claim_name: str
    read_only: bool = False


class Volume(Record):
    persistent_volume_claim: ClaimUse | None = None


class PodSpec(Record):
    containers: list[Container]
    init_containers: list[Container] = Field(default_factory=list)
    resources: Resources = Field(default_factory=Resources)
    overhead: Amounts = Field(default_factory=dict)
    node_name: str | None = None
    node_selector: dict[str, str] = Field(default_factory=dict)
    affinity: Affinity = Field(default_factory=Affinity)
    tolerations: list[PodToleration] = Field(default_factory=list)
    volumes: list[Volume] = Field(default_factory=list)
    priority_class_name: str | None = None
    active_deadline_seconds: int | None = None

    def total(self, kind: Literal["requests", "limits"]) -> Counter[str]:
        """Init containers run one at a time, each beside the sidecars that began before it."""
        lasting = Counter[str]()
        peak = Counter[str]()
        for container in self.init_containers:
            if container.restart_policy == "Always":
                lasting += container.resources.of(kind)
            else:
                peak |= lasting + container.resources.of(kind)
        whole = peak | sum((container.resources.of(kind) for container in self.containers), lasting)
        of_pod = self.resources.limits if kind == "limits" else self.resources.requests
        return Counter({**whole, **of_pod}) + Counter(self.overhead)

    @cached_property
    def needs(self) -> Counter[str]:
        """Of a node."""
        return self.total("requests") + Counter(pods=quantity.ONE)

    def has_affinity_for(self, node: "Node") -> bool:
        required = self.affinity.node_affinity.required
        return not required or any(term.matches(node) for term in required.node_selector_terms)

    def repelled_by(self, node: "Node") -> list[Taint]:
        return [taint for taint in node.taints if not any(each.tolerates(taint) for each in self.tolerations)]


@dataclass(frozen=True)
class PodSet:
    """The pods of one role."""

    role: str
    replicas: int
    pod: PodSpec


@dataclass(frozen=True)
class Node:
    name: str
    labels: dict[str, str]
    taints: list[Taint]
    allocatable: Counter[str]
    in_service: bool

    @classmethod
    def of(cls, node: Object) -> Self:
        spec = node.get("spec", {})
        status = node.get("status", {})
        taints = [Taint.model_validate(each) for each in spec.get("taints", ()) if each["effect"] != "PreferNoSchedule"]
        lasting = [taint for taint in taints if not taint.key.startswith(_PASSING_TAINTS)]
        ready = any(each["type"] == "Ready" and each["status"] == "True" for each in status.get("conditions", ()))
        return cls(
            node["metadata"]["name"],
            node["metadata"].get("labels", {}),
            lasting,
            Counter({name: quantity.parse(amount) for name, amount in status.get("allocatable", {}).items()}),
            in_service=ready and not spec.get("unschedulable") and lasting == taints,
        )
