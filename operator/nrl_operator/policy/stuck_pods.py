"""Pods that will never come up. Kubernetes would keep trying, while the others held their GPUs until the deadline."""

from datetime import timedelta

from nrl_api.causes import Cause
from nrl_operator.policy.observed import AttemptResult, Observed
from nrl_operator.policy.pod_state import PodState

_INIT_FAILURES = 5
_INIT_PATIENCE = timedelta(minutes=10)  # An init container may exit until a server that it needs is up.
_ATTACHED_ELSEWHERE = ("is already exclusively attached", "is already used by pod")
_USE_A_SHARED_CLAIM = "use a ReadWriteMany claim, or spec.storage.uri"


def ending(observed: Observed) -> AttemptResult | None:
    pods = [pod for pod in observed.ray_pods if not pod.gone]
    others_are_coming = observed.attempt and observed.attempt.waiting_at
    for pod in pods:
        subject = f"The {pod.role} pod {pod.name}"
        keeps_failing = pod.init_failures >= _INIT_FAILURES and pod.time_on_node(observed.now) >= _INIT_PATIENCE
        if keeps_failing and not others_are_coming:
            message = f"{subject} failed to start {pod.init_failures} times: {pod.problem}"
            return AttemptResult("Failed", Cause.START_TIMEOUT, message, pod.node)
        if holder := _holder_of_its_claim(observed, pod, pods):
            claims = " or ".join(sorted(pod.claims))
            message = f"{subject} cannot share the claim {claims} with the {holder.role} pod; {_USE_A_SHARED_CLAIM}"
            # A run that has trained had all its pods on one node, and a new cluster may have that again.
            has_trained = observed.status.progress or any(attempt.training_at for attempt in observed.status.attempts)
            return AttemptResult("Failed", Cause.START_TIMEOUT if has_trained else Cause.BAD_SETUP, message, pod.node)
    return None


def reporter_trouble(head: PodState) -> str | None:
    """What keeps the head's reporter down, in a sentence."""
    crash = head.reporter_crash
    if not crash:
        return None
    if crash.reason == "OOMKilled":
        return f"The reporter in the head pod {head.name} keeps running out of memory"
    return f"The reporter in the head pod {head.name} keeps exiting with code {crash.code}: {crash.cause}"


def _holder_of_its_claim(observed: Observed, pod: PodState, pods: list[PodState]) -> PodState | None:
    """A volume that is only being detached gives the same warning, so a live pod of this run must hold it."""
    holders = [other for other in pods if other.started and pod.claims and pod.claims <= other.claims]
    if pod.unschedulable and "ReadWriteOncePod" in (pod.problem or ""):
        return next(iter(holders), None)
    warning = observed.warning or ""
    if warning.startswith(f"{pod.name}: ") and any(words in warning for words in _ATTACHED_ELSEWHERE):
        return next((holder for holder in holders if holder.node != pod.node), None)
    return None
