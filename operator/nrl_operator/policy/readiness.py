"""Whether a run's pods are ready, and if not, why."""

from nrl_api.names import REPLACEABLE_ROLES, SANDBOX_ROLE, SERVICE_ROLE
from nrl_api.spec.root import Spec
from nrl_api.status import Attempt, Phase
from nrl_operator.manifests.services import services_of
from nrl_operator.policy.observed import Observed

NO_PODS_YET = "Waiting for KubeRay to create the pods"
OLD_PODS_REMAIN = "Waiting for the old pods to go"
_POOLED_ROLES = (*REPLACEABLE_ROLES, SANDBOX_ROLE)


def needed_pods(observed: Observed, spec: Spec, attempt: Attempt) -> dict[str, int]:
    """Returns how many pods of each role must be ready for the attempt to begin."""
    counts = _all_pods(observed, spec.with_alternative(attempt.alternative))
    if attempt.restart:  # One of each will do. The rest join when they come.
        counts |= {role: 1 for role in _POOLED_ROLES if role in counts}
    return counts


def _all_pods(observed: Observed, spec: Spec) -> dict[str, int]:
    counts = {"head": 1} | {role: workers.replicas for role, workers in spec.workers.items()}
    if observed.own_cluster and not observed.own_cluster.has_episode_pods:
        counts.pop("episodes", None)
    if services := services_of(spec):
        counts[SERVICE_ROLE] = sum(service.replicas for service in services)
    if pool := spec.sandbox_pool:
        counts[SANDBOX_ROLE] = pool.size
    return counts


def why_not_ready(observed: Observed, spec: Spec, attempt: Attempt) -> tuple[Phase, str] | None:
    """Returns the phase and the message of an attempt that waits for its pods, or None if they are ready."""
    live_pods = [pod for pod in observed.pods if not pod.gone and not pod.is_extra]
    live_pods.sort(key=lambda pod: (pod.scheduled, pod.role, pod.name))
    # A pod under notice is about to be deleted, and a job that was given to it would count that as a fault.
    ready_roles = [pod.role for pod in live_pods if pod.ready and not observed.node_notice(pod)]
    needed = needed_pods(observed, spec, attempt)
    lacking_roles = {role for role, count in needed.items() if ready_roles.count(role) < count}
    old_pods_remain = any(pod.gone and pod.role not in _POOLED_ROLES for pod in observed.pods)
    if not lacking_roles and not old_pods_remain:
        return None

    total = sum(_all_pods(observed, spec.with_alternative(attempt.alternative)).values())
    phase = Phase.STARTING if sum(pod.scheduled for pod in live_pods) >= total else Phase.PENDING
    if observed.action_error:
        return phase, observed.action_error.message
    for pod in [*live_pods, *observed.pods]:  # A live pod's problem goes first.
        if pod.problem:
            return phase, f"Waiting for the {pod.role} pod {pod.name}: {pod.problem}"
    if len(live_pods) < total and observed.cluster and observed.cluster.replica_failure:
        return phase, f"KubeRay cannot create a pod: {observed.cluster.replica_failure}"
    if observed.warning:
        return phase, f"Waiting for pods: {observed.warning}"
    if not live_pods:
        return phase, NO_PODS_YET
    if lacking_roles == {SANDBOX_ROLE}:
        return phase, f"Waiting for sandboxes: {ready_roles.count(SANDBOX_ROLE)} of {needed[SANDBOX_ROLE]} are ready"
    return phase, f"Waiting for pods: {len(ready_roles)} of {total} are ready"
