"""Tells whether an attempt has ended or must stop, and why. Whether it is then retried is up to `retry.py`.

The evidence has three sources, which lag behind each other: the result that the trainer reports, Ray's Jobs API, and
the pods. While they disagree, the attempt stays open for `SILENCE_GRACE`, so that the true cause can show.
"""

from datetime import timedelta

from nrl_api.causes import Cause
from nrl_api.names import NEEDED_ROLES, SANDBOX_ROLE, SERVICE_ROLE
from nrl_api.protocol.events import AttemptEnded
from nrl_api.status import MAX_LAST_LINES, Attempt
from nrl_operator.policy import sandboxes, start_deadline, stuck_pods, usage
from nrl_operator.policy.attempt_result import STOPPED_BEFORE_TRAINING, AttemptResult
from nrl_operator.policy.observed import JobPhase, Observed
from nrl_operator.policy.pod_state import ContainerExit, PodState
from nrl_operator.policy.stages import AttemptStage, stage_of

STOP_GRACE = timedelta(minutes=30)
# For the reporter to answer, and for Kubernetes to notice a dead node, which takes it about a minute.
SILENCE_GRACE = timedelta(minutes=2)


def detect_result(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    """Returns how the open attempt has ended, or None if it goes on."""
    stage = stage_of(attempt)
    result = _job_result(observed, attempt) if stage.has_job else _start_failure(observed)
    result = result or _unreachable_job(observed, attempt) or _timeout(observed, attempt)
    if result and result.outcome != "Succeeded" and stage is AttemptStage.STOPPING:
        return _as_requested_stop(result, attempt)
    return result


def forced_stop_reason(observed: Observed) -> AttemptResult | None:
    """Returns why the attempt must stop although the user did not ask: a deadline or an eviction."""
    if overdue := usage.past_deadline(observed):
        return AttemptResult("Failed", Cause.DEADLINE, overdue)
    for pod in observed.pods:
        notice = _node_reclaim(observed, pod)
        if notice and pod.role != SANDBOX_ROLE and not _has_ready_peer(observed, pod):
            message = f"The node {pod.node} of the {pod.role} pod {pod.name} {notice}"
            return AttemptResult("Stopped", Cause.PREEMPTED, message, pod.node)
    for pod in observed.pods:
        if pod.role in NEEDED_ROLES and pod.in_grace_period:
            why = f"was told to leave ({pod.problem})" if pod.problem else "was deleted"
            return AttemptResult("Stopped", Cause.PREEMPTED, f"The {pod.role} pod {pod.name} {why}", pod.node)
    return None


def _node_reclaim(observed: Observed, pod: PodState) -> str | None:
    """Returns how the cloud is taking the pod's node, if it is."""
    if notice := observed.node_notice(pod):
        return notice
    node = observed.nodes.get(pod.node or "")
    if pod.node_lost and node and node.spot:  # A spot node can go before any notice has reached the API server.
        return "was a spot node, and was lost"
    return None


def _has_ready_peer(observed: Observed, pod: PodState) -> bool:
    """Whether another pod can take over its work. Otherwise the run would stall or fail, and spend a retry."""
    if pod.role in NEEDED_ROLES:
        return False
    peers = [peer for peer in observed.pods if peer.role == pod.role]
    if pod.role == SERVICE_ROLE:  # The pods of one service differ only in the number that ends their names.
        service_name = pod.name.rpartition("-")[0]
        peers = [peer for peer in peers if peer.name.rpartition("-")[0] == service_name]
    return any(peer.ready and not _node_reclaim(observed, peer) for peer in peers)


def _as_requested_stop(result: AttemptResult, attempt: Attempt) -> AttemptResult:
    """Gives the result the cause for which the attempt was asked to stop, whatever went wrong while it did."""
    message = result.message
    if result.outcome != "Stopped":
        message = f"Stopped without a new checkpoint. {message}"
    message = ". ".join(filter(None, [attempt.message, message]))
    if attempt.cause is Cause.DEADLINE:
        return AttemptResult("Failed", attempt.cause, message)
    return AttemptResult("Stopped", attempt.cause, message, attempt.node)


def _job_result(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    """Weighs the trainer's report, the job's phase and the pods against each other."""
    job = observed.job
    summary = observed.summary
    pod_loss = _pod_loss(observed, attempt)
    report = _final_report(observed, attempt, lost_a_pod=pod_loss is not None)
    just_ended = job.ended_at is not None and observed.now - job.ended_at < SILENCE_GRACE

    if report and report.outcome != "Failed":
        return AttemptResult.from_report(report)
    if pod_loss:
        if pod_loss.cause is not Cause.POD_LOST:
            return pod_loss
        # The pod may have gone only after the trainer had saved or finished, which the reporter has yet to say.
        may_have_saved = just_ended and not summary
        return None if may_have_saved else _vanished_spot_node(observed, attempt) or pod_loss
    if report:
        return _reported_failure(observed, attempt, report, just_ended=just_ended)
    if job.phase is JobPhase.ENDED:
        return _unreported_failure(observed, attempt, just_ended=just_ended)
    if job.phase is JobPhase.MISSING and stage_of(attempt) is AttemptStage.STOPPING:
        return STOPPED_BEFORE_TRAINING
    return None


def _final_report(observed: Observed, attempt: Attempt, *, lost_a_pod: bool) -> AttemptEnded | None:
    """Returns the result that the trainer has reported, once it counts.

    That is when its process has ended, for only then is its log complete. But a terminating head pod cannot wait.
    """
    report = observed.summary.ended if observed.summary else None
    if not report:
        return None
    head_is_gone = observed.head_pod and observed.head_pod.gone
    # A kubelet that shuts a pod down, as on a spot node, shows that only afterwards, when the reporter is gone too.
    stopped_unasked = report.outcome == "Stopped" and stage_of(attempt) is not AttemptStage.STOPPING
    if observed.job.phase is JobPhase.ENDED or lost_a_pod or stopped_unasked or head_is_gone:
        return report
    return None


def _reported_failure(
    observed: Observed, attempt: Attempt, report: AttemptEnded, *, just_ended: bool
) -> AttemptResult | None:
    """Returns the failure that the trainer has reported, unless a pod shows a better cause, or may yet."""
    if report.cause in (Cause.POD_LOST, Cause.CRASHED) and (crash := _worker_crash(observed, attempt)):
        return crash
    if report.cause is Cause.POD_LOST and just_ended:
        return None
    pod = next((pod for pod in observed.pods if report.address and pod.ip == report.address), None)
    return AttemptResult.from_report(report, pod.node if pod else None)


def _unreported_failure(observed: Observed, attempt: Attempt, *, just_ended: bool) -> AttemptResult | None:
    """Returns why a job has ended without a report, unless the reporter may yet answer."""
    if crash := _worker_crash(observed, attempt):
        return crash
    summary = observed.summary
    failure = _failure(Cause.CRASHED, f"The driver died: {observed.job.message}", observed.head_pod)
    if not summary:
        return None if just_ended else failure
    last_output = "\n".join(summary.tail[-MAX_LAST_LINES:])
    return failure.with_known_fault(ContainerExit(code=None, reason="", message=last_output))


def _pod_loss(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    """Returns a failure if a pod that the job cannot do without has been lost, replaced or restarted."""
    for pod in observed.pods:
        if pod.role in NEEDED_ROLES and pod.node_lost:
            return _failure(Cause.NODE_LOST, f"The node {pod.node} of the {pod.role} pod {pod.name} was lost", pod)

    head = observed.head_pod
    if not head or head.ended:  # KubeRay replaces a lost head with an empty one, which knows nothing of the job.
        return _lost_pod_failure("The head pod", head)
    if attempt.head and head.restarts != attempt.head.restarts:
        return _crash_failure(head)
    if observed.trainers_hash != attempt.trainers:
        ended_trainer = next((pod for pod in observed.pods if pod.role == "trainer" and pod.ended), None)
        return _worker_crash(observed, attempt) or _lost_pod_failure("A trainer pod", ended_trainer)
    if observed.job.phase is JobPhase.MISSING and attempt.submitted:
        return _failure(Cause.CRASHED, "Ray no longer knows the run's job", head)
    return None


def _vanished_spot_node(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    """Returns a preemption if a spot node of the job no longer exists. If it went unobserved, no pod shows that."""
    for name in attempt.spot_nodes or ():
        node = observed.nodes.get(name)
        if not node or node.removed_at:
            return AttemptResult("Stopped", Cause.PREEMPTED, f"The spot node {name} was removed with its pods", name)
    return None


def _worker_crash(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    """Returns a failure if a worker's Ray container has crashed. Ray only says that an actor died; the pod says why."""
    since = attempt.training_at or attempt.started_at  # Workers also restart to join a new head.
    for pod in observed.pods:
        if pod.role in ("trainer", "auxiliary") and pod.crash and pod.crashed_at and pod.crashed_at >= since:
            return _crash_failure(pod)
    return None


def _start_failure(observed: Observed) -> AttemptResult | None:
    """Returns a failure if a pod will never come up. Kubernetes would restart it again and again until the deadline."""
    for pod in observed.ray_pods:
        if pod.crash and not pod.ready and not pod.gone:
            message = f"Ray does not start in the {pod.role} pod {pod.name}: {pod.crash.cause}"
            failure = _failure(Cause.CRASHED, message, pod).with_known_fault(pod.crash)
            if failure.cause is Cause.BAD_SETUP:
                return failure
    return stuck_pods.detect_failure(observed) or sandboxes.start_failure(observed)


def _unreachable_job(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    """Ends an attempt that the operator can neither follow nor ask to stop. Deleting its pods still makes it save."""
    if observed.key_was_replaced:
        message = "The operator's key was replaced, so the run needs new pods"
        return AttemptResult("Stopped", Cause.KEY_REPLACED, message)
    head = next((pod for pod in observed.pods if pod.role == "head" and not pod.gone), None)
    problem = stuck_pods.reporter_problem(head) if head else None
    if not problem:
        return None
    match stage_of(attempt):
        case AttemptStage.STOPPING:
            return AttemptResult("Stopped", None, f"{problem}, so the run is stopped by deleting its pods")
        case AttemptStage.TRAINING:
            return None  # Training needs no reporter.
        case _:
            return _failure(Cause.CRASHED, problem, head)


def _timeout(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    """Returns a failure if the attempt has taken too long to stop, to start, or to show a sign of life."""
    if attempt.stop_requested_at:
        pod_grace = timedelta(seconds=observed.settings.checkpoints.grace_period_seconds)
        grace = max(STOP_GRACE, pod_grace) if attempt.submitted else SILENCE_GRACE
        if observed.now - attempt.stop_requested_at <= grace:
            return None
        return _failure(Cause.STALLED, f"The trainer did not stop in {grace.total_seconds() // 60:.0f} minutes")

    deadlines = observed.settings.deadlines
    may_be_at_a_breakpoint = attempt.submitted and observed.settings.debug
    if start_deadline.has_passed(observed, attempt) and not may_be_at_a_breakpoint:
        message = f"Training did not begin within spec.deadlines.startSeconds ({deadlines.start_seconds} s)"
        return _failure(Cause.START_TIMEOUT, f"{message}: {observed.status.message}")

    # The trainer's own watchdog finds a stall, unless its whole process is frozen.
    summary = observed.summary
    is_training = summary and summary.progress and not summary.paused and observed.job.phase is not JobPhase.ENDED
    if summary and is_training and summary.silent_seconds > deadlines.stall_seconds + 10:
        return _failure(Cause.STALLED, f"The driver was frozen for over {deadlines.stall_seconds} s", observed.head_pod)
    return None


def _crash_failure(pod: PodState) -> AttemptResult:
    crash = pod.crash
    if crash and crash.reason == "OOMKilled":
        message = f"The {pod.role} pod {pod.name} ran out of memory; raise spec.cluster.{pod.role}.memory"
        return _failure(Cause.HOST_MEMORY, message, pod)
    message = f"Ray restarted in the {pod.role} pod {pod.name}"
    if crash:
        message += f" after exiting with code {crash.code}"
    if crash and crash.cause:
        message += f" ({crash.cause})"
    return _failure(Cause.CRASHED, message, pod).with_known_fault(crash)


def _lost_pod_failure(subject: str, pod: PodState | None) -> AttemptResult:
    message = f"{subject} was lost: {pod.problem}" if pod and pod.problem else f"{subject} was lost"
    return _failure(Cause.POD_LOST, message, pod)


def _failure(cause: Cause, message: str, pod: PodState | None = None) -> AttemptResult:
    return AttemptResult("Failed", cause, message, pod.node if pod else None)
