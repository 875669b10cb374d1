"""Pods that will never come up. Kubernetes would keep trying, while the rest held their GPUs until the deadline."""

from datetime import timedelta

from nrl_api.causes import Cause
from nrl_operator.policy.attempt_result import AttemptResult
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.pod_state import PodState

_MAX_INIT_FAILURES = 5
_INIT_TIMEOUT = timedelta(minutes=10)  # An init container may exit until a server that it needs is up.
_ATTACHED_ELSEWHERE = ("is already exclusively attached", "is already used by pod")
_USE_A_SHARED_CLAIM = "use a ReadWriteMany claim, or spec.storage.uri"


def detect_failure(observed: Observed) -> AttemptResult | None:
    """Returns a failure if an init container keeps failing, or if two pods need a claim that only one can have."""
    pods = [pod for pod in observed.ray_pods if not pod.gone]
    waits_for_other_pods = observed.open_attempt and observed.open_attempt.waiting_at
    for pod in pods:
        subject = f"The {pod.role} pod {pod.name}"
        keeps_failing = pod.init_failures >= _MAX_INIT_FAILURES and pod.time_on_node(observed.now) >= _INIT_TIMEOUT
        if keeps_failing and not waits_for_other_pods:
            message = f"{subject} failed to start {pod.init_failures} times: {pod.problem}"
            return AttemptResult("Failed", Cause.START_TIMEOUT, message, pod.node)
        if holder := _claim_holder(observed, pod, pods):
            claims = " or ".join(sorted(pod.claims))
            message = f"{subject} cannot share the claim {claims} with the {holder.role} pod; {_USE_A_SHARED_CLAIM}"
            # A run that has trained had all its pods on one node, and a new cluster may have that again.
            has_trained = observed.status.progress or any(attempt.training_at for attempt in observed.status.attempts)
            return AttemptResult("Failed", Cause.START_TIMEOUT if has_trained else Cause.BAD_SETUP, message, pod.node)
    return None


def reporter_problem(head: PodState) -> str | None:
    """Returns what keeps the head's reporter down, in a sentence."""
    crash = head.reporter_crash
    if not crash:
        return None
    if crash.reason == "OOMKilled":
        return f"The reporter in the head pod {head.name} keeps running out of memory"
    return f"The reporter in the head pod {head.name} keeps exiting with code {crash.code}: {crash.cause}"


def _claim_holder(observed: Observed, pod: PodState, pods: list[PodState]) -> PodState | None:
    """Returns the pod that keeps this one from its claim.

    A volume that is only being detached gives the same warning, so a live pod of this run must hold it.
    """
    holders = [peer for peer in pods if peer.started and pod.claims and pod.claims <= peer.claims]
    if pod.unschedulable and "ReadWriteOncePod" in (pod.problem or ""):
        return next(iter(holders), None)
    warning = observed.warning or ""
    if warning.startswith(f"{pod.name}: ") and any(phrase in warning for phrase in _ATTACHED_ELSEWHERE):
        return next((holder for holder in holders if holder.node != pod.node), None)
    return None
