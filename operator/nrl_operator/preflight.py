"""The CPU pod that checks a run's model, layout, data and rewards before the run takes GPUs."""

from nrl_api.spec import Spec
from nrl_api.status import Status
from nrl_operator.observed import Observed
from nrl_operator.pod_state import Exit, PodState

CHECKING = "Checking the run and fetching the model, before taking GPUs"


def needed(spec: Spec) -> bool:
    """Without GPUs nothing scarce is held, and the trainer makes the same checks as it starts."""
    return spec.cluster.gpus > 0


def waiting(pod: PodState, warning: str | None) -> str:
    if pod.problem:
        return f"Waiting for the preflight pod {pod.name}: {pod.problem}"
    return f"Waiting for the preflight pod {warning}" if warning else CHECKING


def failure(end: Exit) -> str:
    if end.reason == "OOMKilled":
        return "The preflight ran out of memory; raise spec.cluster.head.memory"
    if end.reported:
        return end.message
    how = f"failed ({end.reason})" if end.code is None else f"exited with code {end.code}"
    return f"The preflight {how}: {end.message or end.reason}"


def has_leftovers(observed: Observed, status: Status) -> bool:
    """A pod is of use only until its verdict is in the status."""
    awaited = {str(attempt.number) for attempt in status.attempts if not attempt.outcome and not attempt.checked}
    return any(pod.attempt not in awaited and not pod.deleting for pod in observed.preflights)
