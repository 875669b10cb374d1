"""Which pods of a run's services should exist. None do while it waits in a queue."""

from nrl_api.names import SERVICE_ROLE
from nrl_api.spec.root import Spec
from nrl_operator.manifests.services import pod_names
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.pod_state import PodState


def missing(observed: Observed) -> list[str]:
    spec = observed.spec
    attempt = observed.attempt
    cluster = observed.own_cluster
    if not (attempt and cluster and isinstance(spec, Spec) and spec.services):
        return []
    ours = cluster.attempt == str(attempt.cluster) and not (cluster.deleting or cluster.released_at)
    ending = attempt.rests_until or attempt.stop_requested_at
    if not ours or ending or observed.in_a_queue or not any(not pod.gone for pod in observed.ray_pods):
        return []
    return sorted(pod_names(observed.owner, spec).keys() - {pod.name for pod in observed.pods})


def surplus(observed: Observed) -> list[PodState]:
    """After a preemption they stay for as long as the run's other pods, which may still be using them."""
    unused = observed.in_a_queue and not any(pod.scheduled for pod in observed.ray_pods)
    return [pod for pod in observed.pods if pod.role == SERVICE_ROLE and not pod.deleting and (pod.ended or unused)]
