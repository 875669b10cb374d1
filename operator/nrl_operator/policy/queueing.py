"""From a cluster's creation until its pods are on nodes: waiting in a queue, and giving back part of a gang."""

import random
from datetime import timedelta

from nrl_api.spec.root import Spec
from nrl_api.status import Attempt, Phase
from nrl_operator.policy import sandboxes, services
from nrl_operator.policy.decision import IMMEDIATELY, POLL, SLOW_POLL, Decision
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.readiness import needed_pods, why_not_ready
from nrl_operator.policy.status import build_status
from nrl_operator.policy.updates import updated

_MIN_BACKOFF_SECONDS = 10
_MAX_BACKOFF_SECONDS = 40  # Before any doubling.
_MAX_DOUBLINGS = 7  # So a run that fits nowhere leaves its GPUs to other runs for most of the time.


def decide_queued(observed: Observed, attempt: Attempt) -> Decision | None:
    """Moves the attempt into or out of QUEUED. Returns None if it neither is nor was in a queue."""
    cluster = observed.own_cluster
    preflight_queue = observed.preflight_pod.gated_in if observed.preflight_pod else None
    cluster_is_queued = cluster and cluster.serves(attempt) and not cluster.released_at and observed.in_a_queue
    if preflight_queue or cluster_is_queued:
        attempt = updated(attempt, queued_at=attempt.queued_at or observed.now, partial_since=None)
        status = build_status(observed, Phase.QUEUED, _queued_message(observed, preflight_queue), attempt)
        return Decision(status, None, SLOW_POLL)
    if attempt.queued_at:
        seconds = (attempt.queued_seconds or 0) + int((observed.now - attempt.queued_at).total_seconds())
        attempt = updated(attempt, queued_at=None, queued_seconds=seconds)
        return Decision(build_status(observed, Phase.PENDING, "Admitted from the queue", attempt), None, IMMEDIATELY)
    return None


def _queued_message(observed: Observed, preflight_queue: str | None) -> str:
    if preflight_queue:
        message = f"The preflight pod is waiting in the queue {preflight_queue}"
    elif observed.queue:
        message = f"Waiting in the queue {observed.queue}"
    else:
        message = "Waiting in a queue"
    pod_problems = (pod.problem for pod in observed.ray_pods if pod.problem and not pod.gone)
    reason = observed.queue_reason or next(pod_problems, None)
    return f"{message}: {reason}" if reason else message


def decide_gang_backoff(observed: Observed, attempt: Attempt) -> Decision | None:
    """Keeps the attempt in GANG_BACKOFF until its pods are gone and its time is up. Returns None at other stages."""
    if not attempt.rests_until:
        return None
    if observed.holds_pods or observed.now < attempt.rests_until:
        status = build_status(observed, Phase.PENDING, observed.status.message or "")
        return Decision(status, observed.teardown(), POLL)
    attempt = updated(attempt, rests_until=None)
    return Decision(build_status(observed, Phase.PENDING, "Asking for its pods again", attempt), None, IMMEDIATELY)


def wait_for_pods(observed: Observed, spec: Spec, attempt: Attempt) -> Decision | None:
    """Waits for the pods, and gives them back if only some find nodes. Returns None once they are ready.

    Two runs that each hold half of what they need would wait for ever. Their timeouts are jittered, so that one gets
    the other's half.
    """
    not_ready = why_not_ready(observed, spec, attempt)
    if not not_ready:
        return None
    phase, message = not_ready
    is_creating_pods = services.missing_pods(observed) or sandboxes.missing_pods(observed)
    if is_creating_pods and not observed.action_error:
        message = observed.status.message or message  # Or each try would wipe out why the last one failed.

    partial_since = None
    if _holds_partial_gang(observed, spec, attempt):
        partial_since = attempt.partial_since or observed.now
        rng = random.Random(f"{observed.owner.uid} {partial_since}")  # The same in each reconcile.
        timeout_seconds = _gang_timeout_seconds(observed, spec) * rng.uniform(1, 1.5)
        if (observed.now - partial_since).total_seconds() >= timeout_seconds:
            return _give_back_pods(observed, attempt, message, rng)
    attempt = updated(attempt, partial_since=partial_since)
    return Decision(build_status(observed, phase, message, attempt), None, SLOW_POLL)


def _give_back_pods(observed: Observed, attempt: Attempt, reason: str, rng: random.Random) -> Decision:
    """Moves the attempt to GANG_BACKOFF, for twice as long each time."""
    give_backs = attempt.give_backs or 0
    backoff_seconds = rng.randint(_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS) * 2 ** min(give_backs, _MAX_DOUBLINGS)
    until = observed.now + timedelta(seconds=backoff_seconds)
    attempt = updated(attempt, partial_since=None, rests_until=until, give_backs=give_backs + 1)
    message = f"Gave back its pods, since only some found nodes, and tries again at {until:%H:%M:%S} UTC. {reason}"
    return Decision(build_status(observed, Phase.PENDING, message, attempt), observed.teardown(), POLL)


def _holds_partial_gang(observed: Observed, spec: Spec, attempt: Attempt) -> bool:
    """Whether some workers are on nodes, but not all pods that the attempt needs.

    A head alone takes no GPUs from anyone, and its waiting workers would lose their place in line.
    """
    scheduled_roles = [pod.role for pod in observed.pods if pod.scheduled and not pod.gone]
    if not any(role in spec.workers for role in scheduled_roles):
        return False
    return any(scheduled_roles.count(role) < count for role, count in needed_pods(observed, spec, attempt).items())


def _gang_timeout_seconds(observed: Observed, spec: Spec) -> int:
    """Returns how long a partial gang is held. A run that a queue has admitted waits longer, to keep its place there.

    It cannot wait for ever: Kueue admits by quota, and two admitted runs may each hold half of fragmented nodes.
    """
    admitted_by_kueue = observed.own_cluster and observed.own_cluster.admitted
    admitted_by_gang_scheduler = observed.queue and any(pod.custom_scheduler for pod in observed.ray_pods)
    if admitted_by_kueue or admitted_by_gang_scheduler:
        return max(spec.deadlines.gang_seconds, spec.deadlines.start_seconds)
    return spec.deadlines.gang_seconds
