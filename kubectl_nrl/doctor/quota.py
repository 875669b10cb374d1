"""Checks a run against the namespace's ResourceQuotas."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding
from kubectl_nrl.doctor.pod_models import PodSet, PodSpec, Requirement
from nrl_api.names import RESOURCE
from nrl_api.schema import quantity

# A run has one of each: its token, the head's Service, itself and its cluster.
_OBJECTS = ("secrets", "count/secrets", "services", "count/services", f"count/{RESOURCE}", "count/rayclusters.ray.io")


def quotas(cluster: ClusterView, groups: Sequence[PodSet]) -> Iterator[Finding]:
    if (found := cluster.items("resourcequotas")) is None:
        yield Check.QUOTA.unknown("you may not list ResourceQuotas")
    elif not found:
        yield Check.QUOTA.ok(f"{cluster.namespace} has no ResourceQuota")
    for quota in found or ():
        yield from list(excesses(quota, groups)) or [Check.QUOTA.ok(f"the run fits {quota['metadata']['name']}")]


def excesses(quota: Object, groups: Sequence[PodSet]) -> Iterator[Finding]:
    name = quota["metadata"]["name"]
    spec = quota.get("spec", {})
    scopes = [Requirement(key=scope, operator="Exists") for scope in spec.get("scopes", ())] + [
        Requirement(key=each["scopeName"], operator=each["operator"], values=each.get("values", []))
        for each in spec.get("scopeSelector", {}).get("matchExpressions", ())
    ]
    demand = Counter(dict.fromkeys(() if scopes else _OBJECTS, quantity.ONE))
    for group in groups:
        if all(scope.holds(_scopes(group.pod)) for scope in scopes):
            demand.update({key: amount * group.replicas for key, amount in _charged(group.pod).items()})
    for key, limit in spec.get("hard", {}).items():
        hard = quantity.parse(limit)
        left = max(0, hard - quantity.parse(quota.get("status", {}).get("used", {}).get(key, 0)))
        needs = f"the run needs {quantity.show(key, demand[key])} {key}, but {name}"
        if demand[key] > hard:
            yield Check.QUOTA.problem(f"{needs} allows {limit}", "ask for less, or for a larger quota")
        elif demand[key] > left:
            message = f"{needs} has {quantity.show(key, left)} of {limit} left"
            yield Check.QUOTA.warning(message, "it will wait until others give some back")


def _scopes(pod: PodSpec) -> dict[str, str]:
    """A run's pods always request something, so none is BestEffort."""
    lifetime = "NotTerminating" if pod.active_deadline_seconds is None else "Terminating"
    priority = {"PriorityClass": pod.priority_class_name} if pod.priority_class_name else {}
    return {lifetime: "", "NotBestEffort": ""} | priority


def _charged(pod: PodSpec) -> dict[str, int]:
    """A quota counts an extended resource, such as a GPU, only as `requests.NAME`."""
    requests = pod.total("requests")
    limits = pod.total("limits")
    return {
        **dict.fromkeys(("pods", "count/pods"), quantity.ONE),
        **{f"requests.{name}": amount for name, amount in requests.items()},
        **{name: amount for name, amount in requests.items() if "/" not in name},
        **{f"limits.{name}": amount for name, amount in limits.items() if "/" not in name},
    }
