"""Checks a run against the namespace's ResourceQuotas."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding
from kubectl_nrl.doctor.pod_models import PodSet, PodSpec, SelectorRequirement
from nrl_api.names import RESOURCE
from nrl_api.schema import quantity

# A run has one of each: its token, the head's Service, itself and its cluster.
_OBJECT_COUNT_KEYS = (
    "secrets",
    "count/secrets",
    "services",
    "count/services",
    f"count/{RESOURCE}",
    "count/rayclusters.ray.io",
)


def check_quotas(cluster: ClusterView, pod_sets: Sequence[PodSet]) -> Iterator[Finding]:
    quotas = cluster.items("resourcequotas")
    if quotas is None:
        yield Check.QUOTA.unknown("you may not list ResourceQuotas")
        return
    if not quotas:
        yield Check.QUOTA.ok(f"{cluster.namespace} has no ResourceQuota")
    for quota in quotas:
        findings = list(exceeded_limits(quota, pod_sets))
        yield from findings or [Check.QUOTA.ok(f"the run fits {quota['metadata']['name']}")]


def exceeded_limits(quota: Object, pod_sets: Sequence[PodSet]) -> Iterator[Finding]:
    """Yields a problem for each limit that the run exceeds alone, and a warning for each with too little left."""
    spec = quota.get("spec", {})
    used = quota.get("status", {}).get("used", {})
    demand = _demand(_scope_requirements(spec), pod_sets)
    for key, limit in spec.get("hard", {}).items():
        hard = quantity.parse(limit)
        remaining = max(0, hard - quantity.parse(used.get(key, 0)))
        opening = f"the run needs {quantity.show(key, demand[key])} {key}, but {quota['metadata']['name']}"
        if demand[key] > hard:
            yield Check.QUOTA.problem(f"{opening} allows {limit}", "ask for less, or for a larger quota")
        elif demand[key] > remaining:
            message = f"{opening} has {quantity.show(key, remaining)} of {limit} left"
            yield Check.QUOTA.warning(message, "it will wait until others give some back")


def _scope_requirements(quota_spec: Object) -> list[SelectorRequirement]:
    requirements = [SelectorRequirement(key=scope, operator="Exists") for scope in quota_spec.get("scopes", ())]
    for expression in quota_spec.get("scopeSelector", {}).get("matchExpressions", ()):
        requirement = SelectorRequirement(
            key=expression["scopeName"], operator=expression["operator"], values=expression.get("values", [])
        )
        requirements.append(requirement)
    return requirements


def _demand(scopes: Sequence[SelectorRequirement], pod_sets: Sequence[PodSet]) -> Counter[str]:
    """Returns what the run would add to a quota with these scopes. A scoped quota counts only pods."""
    demand = Counter[str]()
    if not scopes:
        demand.update(dict.fromkeys(_OBJECT_COUNT_KEYS, quantity.ONE))
    for pod_set in pod_sets:
        if all(scope.matches(_pod_scopes(pod_set.pod)) for scope in scopes):
            demand.update({key: amount * pod_set.replicas for key, amount in _pod_usage(pod_set.pod).items()})
    return demand


def _pod_scopes(pod: PodSpec) -> dict[str, str]:
    """Returns the quota scopes that a pod is in. A run's pods always request something, so none is BestEffort."""
    lifetime = "NotTerminating" if pod.active_deadline_seconds is None else "Terminating"
    scopes = {lifetime: "", "NotBestEffort": ""}
    if pod.priority_class_name:
        scopes["PriorityClass"] = pod.priority_class_name
    return scopes


def _pod_usage(pod: PodSpec) -> dict[str, int]:
    """Returns what one pod adds to each key of a quota. An extended resource counts only as `requests.NAME`."""
    requests = pod.total("requests")
    limits = pod.total("limits")
    return {
        **dict.fromkeys(("pods", "count/pods"), quantity.ONE),
        **{f"requests.{name}": amount for name, amount in requests.items()},
        **{name: amount for name, amount in requests.items() if "/" not in name},
        **{f"limits.{name}": amount for name, amount in limits.items() if "/" not in name},
    }
