"""The CPU pod that checks a run's image, model, data and rewards before the run takes any other."""

from nrl_api.causes import Cause
from nrl_api.spec.root import Spec
from nrl_api.status import Attempt, Status
from nrl_operator.policy.actions import CreatePreflight
from nrl_operator.policy.attempt_result import AttemptResult
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.pod_state import ContainerExit, PodState
from nrl_operator.policy.stages import stage_of

RUNNING_MESSAGE = "Checking the run and fetching the model, before taking its pods"


def is_needed(spec: Spec) -> bool:
    """Whether the run has a preflight. A user's own program has nothing that we could check."""
    return not spec.entrypoint


def is_pending(spec: Spec, attempt: Attempt) -> bool:
    """Whether the attempt has yet to pass its preflight."""
    return is_needed(spec) and not attempt.checked


def create_action(observed: Observed, spec: Spec, attempt: Attempt) -> CreatePreflight:
    return CreatePreflight(
        spec.with_alternative(attempt.alternative),
        observed.site,
        attempt.number,
        "image" if observed.checks_image else "preflight",
    )


def waiting_message(pod: PodState, warning: str | None) -> str:
    """Returns the status message for a preflight pod that has not exited. A warning begins with the pod's name."""
    if pod.problem:
        return f"Waiting for the preflight pod {pod.name}: {pod.problem}"
    return f"Waiting for the preflight pod {warning}" if warning else RUNNING_MESSAGE


def result_of(container_exit: ContainerExit) -> AttemptResult:
    """Returns the result of an attempt that ends with its preflight."""
    summary = container_exit.preflight_summary
    if summary and summary.ended:
        return AttemptResult.from_report(summary.ended)
    if container_exit.reason == "OOMKilled":
        message = "The preflight ran out of memory; raise spec.cluster.head.memory"
        return AttemptResult("Failed", Cause.BAD_INPUT, message)
    code = container_exit.code
    how = f"failed ({container_exit.reason})" if code is None else f"exited with code {code}"
    message = f"The preflight {how}: {container_exit.cause or container_exit.reason}"
    return AttemptResult("Failed", Cause.BAD_INPUT, message).with_known_fault(container_exit)


def has_leftovers(observed: Observed, status: Status) -> bool:
    """Whether a preflight pod is still there although its result is in the status."""
    awaited = {str(attempt.number) for attempt in status.attempts if stage_of(attempt).is_open and not attempt.checked}
    return any(pod.attempt not in awaited and not pod.deleting for pod in observed.preflights)
