"""The clock of `deadlines.startSeconds`.

It stands still while the run waits for a queue, a quota, nodes or an image, and starts anew whenever a download
has made progress. So the deadline ends only a start that is broken, and never one that is merely slow to be served.
"""

from datetime import UTC, datetime, timedelta

from nrl_api.status import Attempt
from nrl_operator.policy import preflight
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.pod_state import PodState
from nrl_operator.policy.readiness import needed_pods, why_not_ready
from nrl_operator.policy.stages import AttemptStage, stage_of
from nrl_operator.policy.updates import updated

_LONGEST_PULL = timedelta(hours=2)  # A 20 GB image at 3 MB/s. Beyond this, the pod is taken to be stuck.


def with_clock_updated(observed: Observed) -> Observed:
    """Returns the same observation, in which the open attempt has recorded its waiting and its downloads."""
    attempt = observed.open_attempt
    if not attempt or attempt.training_at:
        return observed
    attempt = _record_waiting(observed, attempt)
    attempt = _record_download(observed, attempt)
    return observed.with_status(attempts=[*observed.status.attempts[:-1], attempt])


def has_passed(observed: Observed, attempt: Attempt) -> bool:
    """Whether the attempt should have begun to train by now."""
    if attempt.training_at or attempt.waiting_at:
        return False
    uncounted = timedelta(seconds=(attempt.queued_seconds or 0) + (attempt.waiting_seconds or 0))
    since = max(attempt.started_at + uncounted, attempt.downloaded_at or attempt.started_at)
    return (observed.now - since).total_seconds() > observed.settings.deadlines.start_seconds


def _record_waiting(observed: Observed, attempt: Attempt) -> Attempt:
    if _is_waiting(observed, attempt):
        return updated(attempt, waiting_at=attempt.waiting_at or observed.now)
    if not attempt.waiting_at:
        return attempt
    seconds = (attempt.waiting_seconds or 0) + int((observed.now - attempt.waiting_at).total_seconds())
    return updated(attempt, waiting_at=None, waiting_seconds=seconds)


def _record_download(observed: Observed, attempt: Attempt) -> Attempt:
    """Copies the time into the status, since a reporter that misses one request must not end a long download."""
    reported_at = observed.summary.downloaded_at if observed.summary else None
    if not reported_at:
        return attempt
    downloaded_at = datetime.fromtimestamp(int(reported_at.timestamp()), UTC)
    return updated(attempt, downloaded_at=min(downloaded_at, observed.now))


def _is_waiting(observed: Observed, attempt: Attempt) -> bool:
    """Whether the attempt waits for something that stops the clock."""
    spec = observed.spec
    stage = stage_of(attempt)
    if spec is None or stage.has_job:
        return False
    # A queue's time is recorded apart, and `doctor --image` sets the deadline as its time-out.
    if observed.in_a_queue or observed.checks_image:
        return False
    if preflight.is_pending(spec, attempt):
        return _preflight_is_waiting(observed)
    if not why_not_ready(observed, spec, attempt):
        return False

    pods = [pod for pod in observed.pods if not pod.gone]
    if stage is AttemptStage.GANG_BACKOFF or (attempt.waiting_at and not pods):
        return True  # It has given back part of its gang, and asks again.
    is_pulling = any(_is_pulling_an_image(observed, pod) for pod in pods)
    return is_pulling or _is_over_quota(observed) or _lacks_nodes(pods, needed_pods(observed, spec, attempt))


def _preflight_is_waiting(observed: Observed) -> bool:
    pod = observed.preflight_pod
    if not pod:
        return _is_over_quota(observed)
    # Nobody outside can see a running preflight's downloads, so it keeps the deadline itself.
    return pod.ready or pod.unschedulable or _is_pulling_an_image(observed, pod)


def _lacks_nodes(pods: list[PodState], needed: dict[str, int]) -> bool:
    scheduled_roles = [pod.role for pod in pods if pod.scheduled]
    return any(pod.unschedulable and scheduled_roles.count(pod.role) < needed.get(pod.role, 0) for pod in pods)


def _is_pulling_an_image(observed: Observed, pod: PodState) -> bool:
    """Whether the pod is being created and nothing is wrong with it.

    The kubelet reports no progress. But a pull that fails shows as a problem, and a mount that fails as a warning.
    """
    is_being_created = pod.scheduled and not (pod.started or pod.gone or pod.problem or observed.warning)
    return is_being_created and pod.time_on_node(observed.now) < _LONGEST_PULL


def _is_over_quota(observed: Observed) -> bool:
    """Whether a ResourceQuota refuses a request of the operator's or of KubeRay's."""
    # The error of the operator's own request is seen only once, and the status keeps it between two tries.
    operator_error = observed.action_error.message if observed.action_error else observed.status.message
    kuberay_error = observed.own_cluster.replica_failure if observed.own_cluster else None
    return any("exceeded quota" in message for message in (operator_error, kuberay_error) if message)
