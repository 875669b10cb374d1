"""Changes the number of rollout pods under a live attempt."""

from nrl_operator.policy.actions import ScaleRollout
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.pod_state import PodState
from nrl_operator.policy.spec_changes import user_wants_stop


def scale_action(observed: Observed) -> ScaleRollout | None:
    """Returns the action that brings the cluster to the size in the spec, if one is due."""
    attempt = observed.open_attempt
    cluster = observed.own_cluster
    replicas = _new_replicas(observed)
    if not attempt or not cluster or cluster.deleting or replicas is None:
        return None
    if observed.queue:
        return None  # Kueue would delete all pods of a cluster that changes its size.
    if user_wants_stop(observed, attempt) or why_not_scaled(observed):
        return None

    pods = [pod for pod in observed.pods if pod.role == "rollout" and not pod.is_extra]
    return ScaleRollout(cluster.uid, replicas, surplus_pods(pods, replicas))


def surplus_pods(pods: list[PodState], wanted: int) -> tuple[str, ...]:
    """Returns the names of the pods to remove so that the `wanted` healthiest ones stay."""
    healthiest_first = sorted(pods, key=lambda pod: (pod.gone, not pod.ready))
    return tuple(pod.name for pod in healthiest_first[wanted:])


def why_not_scaled(observed: Observed) -> str | None:
    """Returns why the run keeps its size. `kubectl scale` gets past the limits that are checked as a run begins."""
    if observed.spec is None or _new_replicas(observed) is None:
        return None
    return next(iter(observed.spec.cluster_errors()), None)


def _new_replicas(observed: Observed) -> int | None:
    """Returns the number of rollout pods in the spec, if the cluster has another."""
    cluster = observed.own_cluster
    rollout = observed.settings.cluster.rollout
    if cluster and rollout and cluster.rollout_replicas not in (None, rollout.replicas):
        return rollout.replicas
    return None
