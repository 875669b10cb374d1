"""Whether a run's pods are ready, and if not, why."""

from nrl_api.names import REPLACEABLE_ROLES, SERVICE_ROLE
from nrl_api.spec.root import Spec
from nrl_api.status import Attempt, Phase
from nrl_operator.policy.observed import Observed

NO_PODS_YET = "Waiting for KubeRay to create the pods"


def needed_pods(spec: Spec, attempt: Attempt | None = None) -> dict[str, int]:
    """By role, for the attempt to begin. Without one, all that the run has."""
    needed = {"head": 1} | {role: workers.replicas for role, workers in spec.cluster.workers.items()}
    needed |= {SERVICE_ROLE: sum(each.replicas for each in spec.services)} if spec.services else {}
    if attempt and attempt.restart:
        needed |= {role: 1 for role in REPLACEABLE_ROLES if role in needed}  # The others join when they come.
    return needed


def waiting_for(observed: Observed, spec: Spec, attempt: Attempt) -> tuple[Phase, str] | None:
    needed = needed_pods(spec, attempt)
    wanted = sum(needed_pods(spec).values())
    pods = sorted((pod for pod in observed.pods if not pod.gone), key=lambda p: (p.scheduled, p.role, p.name))
    ready = sum(pod.ready for pod in pods)
    settled = not any(pod.gone and pod.role not in REPLACEABLE_ROLES for pod in observed.pods)
    if settled and all(sum(pod.ready and pod.role == role for pod in pods) >= needed[role] for role in needed):
        return None

    phase = Phase.STARTING if sum(pod.scheduled for pod in pods) >= wanted else Phase.PENDING
    if observed.refusal:
        return phase, observed.refusal.message
    if troubled := next((pod for pod in [*pods, *observed.pods] if pod.problem), None):
        return phase, f"Waiting for the {troubled.role} pod {troubled.name}: {troubled.problem}"
    if len(pods) < wanted and observed.cluster and observed.cluster.refusal:
        return phase, f"KubeRay cannot create a pod: {observed.cluster.refusal}"
    if observed.warning:
        return phase, f"Waiting for pods: {observed.warning}"
    if not pods:
        return phase, NO_PODS_YET
    return phase, f"Waiting for pods: {ready} of {wanted} are ready"
