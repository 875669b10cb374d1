"""From a cluster's creation until its pods are on nodes: waiting in a queue, and giving back part of a gang."""

import random
from datetime import timedelta

from nrl_api.spec.root import Spec
from nrl_api.status import Attempt, Phase
from nrl_operator.policy import services
from nrl_operator.policy.finalize import finalize
from nrl_operator.policy.observed import POLL_SECONDS, WAIT_SECONDS, Decision, Observed
from nrl_operator.policy.readiness import needed_pods, waiting_for

_REST_SECONDS = (10, 40)
_MOST_DOUBLINGS = 7  # So a run that fits nowhere leaves its GPUs to others for most of the time.


def queued(observed: Observed, attempt: Attempt) -> Decision | None:
    cluster = observed.own_cluster
    gated_in = observed.preflight.gated_in if observed.preflight else None
    is_this_attempts = cluster and cluster.attempt == str(attempt.cluster) and not cluster.released_at
    if gated_in or (observed.in_a_queue and is_this_attempts):
        pods = observed.ray_pods
        queue = gated_in or observed.queue
        reason = observed.queue_reason or next((pod.problem for pod in pods if pod.problem and not pod.gone), None)
        place = f"the queue {queue}" if queue else "a queue"
        message = f"The preflight pod is waiting in {place}" if gated_in else f"Waiting in {place}"
        attempt = attempt.model_copy(update={"queued_at": attempt.queued_at or observed.now, "partial_since": None})
        status = finalize(observed, Phase.QUEUED, ": ".join(filter(None, [message, reason])), attempt)
        return Decision(status, None, WAIT_SECONDS)
    if attempt.queued_at:
        seconds = (attempt.queued_seconds or 0) + int((observed.now - attempt.queued_at).total_seconds())
        attempt = attempt.model_copy(update={"queued_at": None, "queued_seconds": seconds})
        return Decision(finalize(observed, Phase.PENDING, "Admitted from the queue", attempt), None, 0)
    return None


def resting(observed: Observed, attempt: Attempt) -> Decision | None:
    if not attempt.rests_until:
        return None
    message = observed.status.message or ""
    if observed.own_cluster or observed.pods or observed.now < attempt.rests_until:
        return Decision(finalize(observed, Phase.PENDING, message), observed.tear_down, POLL_SECONDS)
    attempt = attempt.model_copy(update={"rests_until": None})
    return Decision(finalize(observed, Phase.PENDING, "Asking for its pods again", attempt), None, 0)


def waiting(observed: Observed, spec: Spec, attempt: Attempt) -> Decision | None:
    """Two runs that each hold half would wait for ever. Their times differ, so that one gets the other's half."""
    if not (state := waiting_for(observed, spec, attempt)):
        return None
    phase, message = state
    if services.missing(observed) and not observed.refusal:
        message = observed.status.message or message  # Or each try would wipe out why the last one failed.
    since = (attempt.partial_since or observed.now) if _holds_a_part(observed, spec, attempt) else None
    dice = random.Random(f"{observed.owner.uid} {since}")
    if since and (observed.now - since).total_seconds() >= _patience_seconds(observed, spec) * dice.uniform(1, 1.5):
        earlier = attempt.give_backs or 0
        until = observed.now + timedelta(seconds=dice.randint(*_REST_SECONDS) * 2 ** min(earlier, _MOST_DOUBLINGS))
        attempt = attempt.model_copy(update={"partial_since": None, "rests_until": until, "give_backs": earlier + 1})
        message = f"Gave back its pods, since only some found nodes, and tries again at {until:%H:%M:%S} UTC. {message}"
        return Decision(finalize(observed, Phase.PENDING, message, attempt), observed.tear_down, POLL_SECONDS)
    attempt = attempt.model_copy(update={"partial_since": since})
    return Decision(finalize(observed, phase, message, attempt), None, WAIT_SECONDS)


def _holds_a_part(observed: Observed, spec: Spec, attempt: Attempt) -> bool:
    """A head alone takes no GPUs from anyone, and its waiting workers would lose their place in line."""
    held = [pod.role for pod in observed.pods if pod.scheduled and not pod.gone]
    has_workers = any(role in spec.cluster.workers for role in held)
    return has_workers and any(held.count(role) < count for role, count in needed_pods(spec, attempt).items())


def _patience_seconds(observed: Observed, spec: Spec) -> int:
    """A run that a queue has admitted waits longer, since giving back loses its place there.

    It cannot wait for ever: Kueue admits by quota, and two admitted runs may each hold half of fragmented nodes.
    """
    by_kueue = observed.own_cluster and observed.own_cluster.admitted
    by_gang_scheduler = observed.queue and any(pod.own_scheduler for pod in observed.ray_pods)
    limits = spec.deadlines
    return max(limits.gang_seconds, limits.start_seconds) if by_kueue or by_gang_scheduler else limits.gang_seconds
