"""Gives up the pods of a dead node before Kubernetes evicts them, if the run has lost touch with that node too.

A node is also unreachable while only its kubelet is down, and for a moment after an outage of the API server. Its pods
work then, which is why they tolerate that state for a while. A user's longer toleration is respected.
"""

from dataclasses import replace

from nrl_api.causes import Cause
from nrl_operator.policy.observed import JobPhase, Observed
from nrl_operator.policy.pod_state import PodState


def with_pods_given_up(observed: Observed) -> Observed:
    """Returns the observation as it would be if Kubernetes had evicted the run's pods from those nodes."""
    unreachable_nodes = {name for name, node in observed.nodes.items() if node.is_unreachable}
    dead_nodes = {pod.node for pod in observed.pods if pod.node in unreachable_nodes and _is_silent(observed, pod)}
    dead_nodes -= {pod.node for pod in observed.pods if pod.waits_for_dead_node}
    if not dead_nodes:
        return observed
    pods = tuple(
        replace(pod, node_lost=True, ready=False, deleting=True, grace_ends=observed.now)
        if pod.node in dead_nodes
        else pod
        for pod in observed.pods
    )
    return replace(observed, pods=pods)


def _is_silent(observed: Observed, pod: PodState) -> bool:
    """Whether the pod is a head that does not answer the operator, or a worker that the driver has reported lost."""
    if pod == observed.head_pod:
        return observed.job.phase is JobPhase.UNKNOWN and not observed.job.is_strange_answer and not observed.summary
    report = observed.summary.ended if observed.summary else None
    return bool(report and report.cause is Cause.POD_LOST and report.address and report.address == pod.ip)
