"""Whether an attempt is over or must stop, and why."""

from dataclasses import replace
from datetime import timedelta

from nrl_api.causes import Cause
from nrl_api.names import NEEDED_ROLES, SERVICE_ROLE
from nrl_api.protocol import known_faults
from nrl_api.protocol.events import AttemptEnded
from nrl_api.redaction.masking import Mask
from nrl_api.spec.root import Spec
from nrl_api.status import MAX_LAST_LINES, Attempt
from nrl_operator.policy import start_deadline, stuck_pods, usage
from nrl_operator.policy.observed import AttemptResult, JobPhase, Observed
from nrl_operator.policy.pod_state import Exit, PodState

STOP_GRACE = timedelta(minutes=30)
# For the reporter to answer, and for Kubernetes to notice a dead node, which takes it about a minute.
SILENCE_GRACE = timedelta(minutes=2)


def stop_reason(observed: Observed) -> AttemptResult | None:
    """Other than the user's wish."""
    if overdue := usage.past_deadline(observed):
        return AttemptResult("Failed", Cause.DEADLINE, overdue)
    for pod in observed.pods:
        if (notice := _reclaim_of(observed, pod)) and not _has_a_ready_peer(observed, pod):
            message = f"The node {pod.node} of the {pod.role} pod {pod.name} {notice}"
            return AttemptResult("Stopped", Cause.PREEMPTED, message, pod.node)
    for pod in observed.pods:
        if pod.role in NEEDED_ROLES and pod.leaving:
            why = f"was told to leave ({pod.problem})" if pod.problem else "was deleted"
            return AttemptResult("Stopped", Cause.PREEMPTED, f"The {pod.role} pod {pod.name} {why}", pod.node)
    return None


def _reclaim_of(observed: Observed, pod: PodState) -> str | None:
    """How the cloud takes the pod's node. A spot node can go before any notice has reached the API server."""
    node = observed.nodes.get(pod.node or "")
    unannounced = "was a spot node, and was lost" if pod.node_lost and node and node.spot else None
    return observed.notice_to(pod) or unannounced


def _has_a_ready_peer(observed: Observed, pod: PodState) -> bool:
    """Whether another pod can take over its work. Otherwise the run would stall or fail, and spend a retry."""
    if pod.role in NEEDED_ROLES:
        return False
    peers = [other for other in observed.pods if other.role == pod.role]
    if pod.role == SERVICE_ROLE:  # The pods of one service differ only in the number that ends their names.
        peers = [other for other in peers if other.name.rpartition("-")[0] == pod.name.rpartition("-")[0]]
    return any(peer.ready and not _reclaim_of(observed, peer) for peer in peers)


def ending(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    result = _of_job(observed, attempt) if attempt.head else _cannot_start(observed)
    result = result or _unreachable(observed, attempt) or _out_of_time(observed, attempt)
    if not result or result.outcome == "Succeeded":
        return result
    if not attempt.stop_requested_at:
        return result
    saved = result.message if result.outcome == "Stopped" else f"Stopped without a new checkpoint. {result.message}"
    message = ". ".join(filter(None, [attempt.message, saved]))
    if attempt.cause is Cause.DEADLINE:
        return AttemptResult("Failed", attempt.cause, message)
    return AttemptResult("Stopped", attempt.cause, message, attempt.node)


def _of_job(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    job = observed.job
    summary = observed.summary
    head = observed.head
    loss = _loss(observed, attempt)
    word = summary.ended if summary else None
    # A kubelet that shuts a pod down, as on a spot node, shows that only afterwards, when the reporter is gone too.
    unasked = word and word.outcome == "Stopped" and not attempt.stop_requested_at
    # The trainer's word counts once its process has ended, for only then is its log whole. A leaving head cannot wait.
    if not (job.phase is JobPhase.ENDED or loss or unasked or (head and head.gone)):
        word = None
    if word and word.outcome != "Failed":
        return AttemptResult.of(word)
    just_ended = job.ended_at and observed.now - job.ended_at < SILENCE_GRACE
    if loss:
        # The pod may have gone only after the trainer had saved or finished, which the reporter has yet to say.
        return None if loss.cause is Cause.POD_LOST and just_ended and not summary else loss
    if not word and job.phase is not JobPhase.ENDED:
        stopped_early = attempt.stop_requested_at and job.phase is JobPhase.MISSING
        return AttemptResult("Stopped", None, "Stopped before training began") if stopped_early else None
    if (not word or word.cause in (Cause.POD_LOST, Cause.CRASHED)) and (restarted := _restarted(observed, attempt)):
        return restarted
    unexplained = word.cause is Cause.POD_LOST if word else not summary
    if unexplained and just_ended:
        return None
    if word:
        return _reported(observed, word)
    output = Exit(None, "", "\n".join(summary.tail[-MAX_LAST_LINES:])) if summary else None
    return with_signature(_failed(Cause.CRASHED, f"The driver died: {job.message}", head), output)


def _loss(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    head = observed.head
    for pod in observed.pods:
        if pod.role in NEEDED_ROLES and pod.node_lost:
            return _failed(Cause.NODE_LOST, f"The node {pod.node} of the {pod.role} pod {pod.name} was lost", pod)
    # KubeRay replaces a lost head with an empty one, which knows nothing of the job.
    if not head or head.ended:
        return _failed(Cause.POD_LOST, _lost("The head pod", head), head)
    if attempt.head and head.restarts != attempt.head.restarts:
        return _crash(head)
    if observed.trainers != attempt.trainers:
        ended = next((pod for pod in observed.pods if pod.role == "trainer" and pod.ended), None)
        return _restarted(observed, attempt) or _failed(Cause.POD_LOST, _lost("A trainer pod", ended), ended)
    if observed.job.phase is JobPhase.MISSING and attempt.submitted:
        return _failed(Cause.CRASHED, "Ray no longer knows the run's job", head)
    return None


def _unreachable(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    """For a job that the operator can neither follow nor ask to stop. Deleting its pods still makes it save."""
    if observed.key_was_replaced:
        return AttemptResult(
            "Stopped", Cause.KEY_REPLACED, "The operator's key was replaced, so the run needs new pods"
        )
    head = next((pod for pod in observed.pods if pod.role == "head" and not pod.gone), None)
    trouble = stuck_pods.reporter_trouble(head) if head else None
    if trouble and attempt.stop_requested_at:
        return AttemptResult("Stopped", None, f"{trouble}, so the run is stopped by deleting its pods")
    if trouble and not attempt.training_at:
        return _failed(Cause.CRASHED, trouble, head)
    return None


def _restarted(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    """Ray only says that an actor died; its pod says why."""
    since = attempt.training_at or attempt.started_at  # Workers also restart to join a new head.
    for pod in observed.pods:
        if pod.role in ("trainer", "auxiliary") and pod.crash and pod.crashed_at and pod.crashed_at >= since:
            return _crash(pod)
    return None


def _crash(pod: PodState) -> AttemptResult:
    if pod.crash and pod.crash.reason == "OOMKilled":
        message = f"The {pod.role} pod {pod.name} ran out of memory; raise spec.cluster.{pod.role}.memory"
        return _failed(Cause.HOST_MEMORY, message, pod)
    how = f" after exiting with code {pod.crash.code}" if pod.crash else ""
    how += f" ({pod.crash.cause})" if pod.crash and pod.crash.cause else ""
    return with_signature(
        _failed(Cause.CRASHED, f"Ray restarted in the {pod.role} pod {pod.name}{how}", pod), pod.crash
    )


def with_signature(ending: AttemptResult, end: Exit | None) -> AttemptResult:
    """By a container's last output."""
    if end and (signature := known_faults.find(end.message)):
        lines = tuple(filter(str.strip, Mask().text(end.message).splitlines()))
        return replace(ending, cause=signature.cause, signature=signature.name, last_lines=lines)
    return ending


def _cannot_start(observed: Observed) -> AttemptResult | None:
    """Kubernetes would start a broken Ray again and again, until the deadline."""
    for pod in observed.ray_pods:
        if pod.crash and not pod.ready and not pod.gone:
            message = f"Ray does not start in the {pod.role} pod {pod.name}: {pod.crash.cause}"
            if (found := with_signature(_failed(Cause.CRASHED, message, pod), pod.crash)).cause is Cause.BAD_SETUP:
                return found
    return stuck_pods.ending(observed)


def _reported(observed: Observed, word: AttemptEnded) -> AttemptResult:
    pod = next((pod for pod in observed.pods if word.address and pod.ip == word.address), None)
    return AttemptResult.of(word, pod.node if pod else None)


def _out_of_time(observed: Observed, attempt: Attempt) -> AttemptResult | None:
    limits = observed.deadlines
    summary = observed.summary
    if stopping := attempt.stop_requested_at:
        grace = max(STOP_GRACE, observed.grace_period) if attempt.submitted else SILENCE_GRACE
        message = f"The trainer did not stop in {grace.total_seconds() // 60:.0f} minutes"
        return _failed(Cause.STALLED, message) if observed.now - stopping > grace else None
    may_pause = attempt.submitted and isinstance(observed.spec, Spec) and observed.spec.debug
    if start_deadline.has_passed(observed, attempt) and not may_pause:
        message = f"Training did not begin within spec.deadlines.startSeconds ({limits.start_seconds} s)"
        return _failed(Cause.START_TIMEOUT, f"{message}: {observed.status.message}")
    # The trainer watches itself, unless its whole process is frozen.
    frozen = summary and summary.progress and not summary.paused and summary.silent_seconds > limits.stall_seconds + 10
    if frozen and observed.job.phase is not JobPhase.ENDED:
        return _failed(Cause.STALLED, f"The driver was frozen for over {limits.stall_seconds} s", observed.head)
    return None


def _lost(which: str, pod: PodState | None) -> str:
    return f"{which} was lost: {pod.problem}" if pod and pod.problem else f"{which} was lost"


def _failed(cause: Cause, message: str, pod: PodState | None = None) -> AttemptResult:
    return AttemptResult("Failed", cause, message, pod.node if pod else None)
