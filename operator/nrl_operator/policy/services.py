"""Which pods of `spec.services` should exist. None do while the run waits in a queue."""

from nrl_api.names import SERVICE_ROLE
from nrl_operator.manifests.services import pod_names, services_of
from nrl_operator.policy.actions import SyncServices
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.pod_state import PodState
from nrl_operator.policy.stages import AttemptStage, stage_of


def sync_action(observed: Observed) -> SyncServices | None:
    """Returns the action that creates and deletes service pods, if any is missing or surplus."""
    if not observed.spec or not observed.cluster:
        return None  # The pods belong to the cluster, so Kubernetes deletes them with it.
    missing = missing_pods(observed)
    surplus = surplus_pods(observed)
    if not missing and not surplus:
        return None
    return SyncServices(observed.cluster.uid, observed.spec, observed.site, tuple(missing), tuple(surplus))


def missing_pods(observed: Observed) -> list[str]:
    """Returns the names of the service pods that should be created now."""
    spec = observed.spec
    if not spec or not services_of(spec) or not are_guests_due(observed):
        return []
    existing = {pod.name for pod in observed.pods}
    return sorted(pod_names(observed.owner, spec).keys() - existing)


def surplus_pods(observed: Observed) -> list[PodState]:
    """Returns the service pods that have ended, or all of them if the run is back in its queue."""
    unused = is_back_in_its_queue(observed)
    return [pod for pod in observed.pods if pod.role == SERVICE_ROLE and not pod.deleting and (pod.ended or unused)]


def are_guests_due(observed: Observed) -> bool:
    """Whether pods of services and sandboxes may be created: the run is admitted, and is not giving its pods up."""
    attempt = observed.open_attempt
    cluster = observed.own_cluster
    if not attempt or not cluster:
        return False
    if not cluster.serves(attempt) or cluster.deleting or cluster.released_at:
        return False
    if stage_of(attempt) in (AttemptStage.GANG_BACKOFF, AttemptStage.STOPPING) or observed.in_a_queue:
        return False
    return not all(pod.gone for pod in observed.ray_pods)


def is_back_in_its_queue(observed: Observed) -> bool:
    """Whether the run is queued, and has no Ray pod left that may still use a service or a sandbox."""
    return observed.in_a_queue and not any(pod.scheduled for pod in observed.ray_pods)
