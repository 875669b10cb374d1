"""The CPU pod that checks a run's image, model, data and rewards before the run takes any other."""

from nrl_api.causes import Cause
from nrl_api.spec.root import Spec
from nrl_api.status import Status
from nrl_operator.policy.attempt_result import with_signature
from nrl_operator.policy.observed import AttemptResult, Observed
from nrl_operator.policy.pod_state import Exit, PodState

CHECKING = "Checking the run and fetching the model, before taking its pods"


def is_needed(spec: Spec) -> bool:
    return not spec.entrypoint


def waiting(pod: PodState, warning: str | None) -> str:
    if pod.problem:
        return f"Waiting for the preflight pod {pod.name}: {pod.problem}"
    return f"Waiting for the preflight pod {warning}" if warning else CHECKING


def ending(end: Exit) -> AttemptResult:
    if end.verdict and end.verdict.ended:
        return AttemptResult.of(end.verdict.ended)
    if end.reason == "OOMKilled":
        return AttemptResult(
            "Failed", Cause.BAD_INPUT, "The preflight ran out of memory; raise spec.cluster.head.memory"
        )
    how = f"failed ({end.reason})" if end.code is None else f"exited with code {end.code}"
    message = f"The preflight {how}: {end.cause or end.reason}"
    return with_signature(AttemptResult("Failed", Cause.BAD_INPUT, message), end)


def has_leftovers(observed: Observed, status: Status) -> bool:
    """A pod is of use only until its verdict is in the status."""
    awaited = {str(attempt.number) for attempt in status.attempts if not attempt.outcome and not attempt.checked}
    return any(pod.attempt not in awaited and not pod.deleting for pod in observed.preflights)
