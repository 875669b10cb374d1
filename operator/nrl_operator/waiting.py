"""Whether a run's pods are ready, and if not, why."""

from nrl_api.spec import Spec
from nrl_api.status import Phase
from nrl_operator.observed import Observed


def waiting_for(observed: Observed, spec: Spec) -> tuple[Phase, str] | None:
    wanted = 1 + sum(workers.replicas for workers in spec.cluster.workers.values())
    pods = sorted((pod for pod in observed.pods if not pod.gone), key=lambda p: (p.scheduled, p.role, p.name))
    ready = sum(pod.ready for pod in pods)
    if ready >= wanted and any(pod.role == "head" and pod.ready for pod in pods):
        return None

    phase = Phase.STARTING if sum(pod.scheduled for pod in pods) >= wanted else Phase.PENDING
    if troubled := next((pod for pod in [*pods, *observed.pods] if pod.problem), None):
        return phase, f"Waiting for the {troubled.role} pod {troubled.name}: {troubled.problem}"
    if len(pods) < wanted and observed.cluster and observed.cluster.refusal:
        return phase, f"KubeRay cannot create a pod: {observed.cluster.refusal}"
    if observed.warning:
        return phase, f"Waiting for pods: {observed.warning}"
    if not pods:
        return phase, "Waiting for KubeRay to create the pods"
    return phase, f"Waiting for pods: {ready} of {wanted} are ready"
