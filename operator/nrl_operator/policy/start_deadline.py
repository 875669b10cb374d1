"""The clock of `deadlines.startSeconds`.

It stands still while the run waits for a queue, a quota, nodes or an image, and starts anew whenever a download
has made progress. So the deadline ends only a start that is broken, and never one that is merely slow to be served.
"""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from nrl_api.spec.root import Spec
from nrl_api.status import Attempt
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.pod_state import PodState
from nrl_operator.policy.readiness import needed_pods, waiting_for

_LONGEST_PULL = timedelta(hours=2)  # A 20 GB image at 3 MB/s. Beyond this, the pod is taken to be stuck.


def with_clock_updated(observed: Observed) -> Observed:
    """The same observation, in which the open attempt has recorded its waiting and its downloads."""
    attempt = observed.attempt
    if not attempt or attempt.training_at:
        return observed
    attempt = _record_download(observed, _record_waiting(observed, attempt))
    attempts = [*observed.status.attempts[:-1], attempt]
    return replace(observed, status=observed.status.model_copy(update={"attempts": attempts}))


def has_passed(observed: Observed, attempt: Attempt) -> bool:
    if attempt.training_at or attempt.waiting_at:
        return False
    uncounted = timedelta(seconds=(attempt.queued_seconds or 0) + (attempt.waiting_seconds or 0))
    since = max(attempt.started_at + uncounted, attempt.downloaded_at or attempt.started_at)
    return (observed.now - since).total_seconds() > observed.deadlines.start_seconds


def _record_waiting(observed: Observed, attempt: Attempt) -> Attempt:
    if _waits(observed, attempt):
        return attempt.model_copy(update={"waiting_at": attempt.waiting_at or observed.now})
    if not attempt.waiting_at:
        return attempt
    seconds = (attempt.waiting_seconds or 0) + int((observed.now - attempt.waiting_at).total_seconds())
    return attempt.model_copy(update={"waiting_at": None, "waiting_seconds": seconds})


def _record_download(observed: Observed, attempt: Attempt) -> Attempt:
    """The status keeps the time, since a reporter that misses one answer must not end a long download."""
    reported = observed.summary.downloaded_at if observed.summary else None
    if not reported:
        return attempt
    downloaded_at = datetime.fromtimestamp(int(reported.timestamp()), UTC)
    return attempt.model_copy(update={"downloaded_at": min(downloaded_at, observed.now)})


def _waits(observed: Observed, attempt: Attempt) -> bool:
    spec = observed.spec
    # A queue's time is recorded apart, and `doctor --image` sets the deadline as its time-out.
    if attempt.head or not isinstance(spec, Spec) or observed.in_a_queue or observed.checks_image:
        return False
    if not spec.entrypoint and not attempt.checked:
        return _preflight_waits(observed)
    if not waiting_for(observed, spec, attempt):
        return False
    pods = [pod for pod in observed.pods if not pod.gone]
    if attempt.rests_until or (attempt.waiting_at and not pods):
        return True  # It has given back part of its gang, and asks again.
    pulling = any(_pulls_an_image(observed, pod) for pod in pods)
    return pulling or _is_over_quota(observed) or _lacks_nodes(pods, needed_pods(spec, attempt))


def _preflight_waits(observed: Observed) -> bool:
    pod = observed.preflight
    if not pod:
        return _is_over_quota(observed)
    # Nobody outside can see a running preflight's downloads, so it keeps the deadline itself.
    return pod.ready or pod.unschedulable or _pulls_an_image(observed, pod)


def _lacks_nodes(pods: list[PodState], needed: dict[str, int]) -> bool:
    placed = [pod.role for pod in pods if pod.scheduled]
    return any(pod.unschedulable and placed.count(pod.role) < needed.get(pod.role, 0) for pod in pods)


def _pulls_an_image(observed: Observed, pod: PodState) -> bool:
    """The kubelet reports no progress. But a pull that fails shows as a problem, and a mount as a warning."""
    is_being_created = pod.scheduled and not (pod.started or pod.gone or pod.problem or observed.warning)
    return is_being_created and pod.time_on_node(observed.now) < _LONGEST_PULL


def _is_over_quota(observed: Observed) -> bool:
    """A refusal of the operator's own request is seen only once, and the status keeps it between two tries."""
    of_operator = observed.refusal.message if observed.refusal else observed.status.message
    of_kuberay = observed.own_cluster.refusal if observed.own_cluster else None
    return any("exceeded quota" in message for message in (of_operator, of_kuberay) if message)
