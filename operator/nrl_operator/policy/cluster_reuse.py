"""Keeps a RayCluster beyond its run, so that the next run of that name can take it over.

    launch --replace annotates the old run ──> it stops and releases its cluster ──> the plugin deletes it and creates
    the new run ──> that adopts the cluster (`start_attempt.take_over`)

`spec.keepClusterSeconds` keeps the cluster of a finished run for the same purpose. A released cluster that nobody
adopts is deleted.

A run that is edited and resumed while it still has its pods goes on with them (`start_attempt.go_on_in_place`).
"""

from dataclasses import replace
from datetime import datetime, timedelta

from nrl_api.causes import Cause
from nrl_api.status import Attempt, KeptCluster, Phase, Status
from nrl_operator.policy.actions import ReleaseCluster
from nrl_operator.policy.cluster_state import ClusterState
from nrl_operator.policy.decision import IMMEDIATELY, Decision, Requeue
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.spec_changes import was_edited
from nrl_operator.policy.stages import AttemptStage, stage_of

HAND_OVER_TIMEOUT = timedelta(minutes=2)
_MAX_REQUEUE_SECONDS = 300  # The usage goes on counting.


def mark_reusable(observed: Observed, attempt: Attempt) -> Observed:
    """Allows the cluster of an attempt that has ended to be kept, if it is healthy and surely runs nothing."""
    is_idle = (attempt.submitted and observed.job.is_over) if attempt.head else observed.handing_over
    is_healthy = attempt.cause not in (Cause.GPU_FAULT, Cause.DEADLINE)
    return observed.with_status(kept_cluster=KeptCluster(until=observed.now) if is_idle and is_healthy else None)


def kept_cluster(observed: Observed, status: Status) -> KeptCluster | None:
    """Returns that field of the status that is about to be written. Only `mark_reusable` can begin the keeping."""
    spec = observed.spec
    cluster = observed.own_cluster
    ended_at = status.attempts[-1].ended_at if status.attempts else None
    if not (observed.status.kept_cluster and ended_at and spec and cluster and not cluster.deleting):
        return None

    has_finished = bool(status.phase and status.phase.ended)
    is_being_stopped = spec.suspend and status.phase is Phase.SUSPENDING
    is_resuming = _is_resuming(observed, status)
    duration = timedelta(seconds=spec.keep_cluster_seconds or 0) if has_finished or is_resuming else timedelta()
    if is_resuming or (observed.handing_over and (has_finished or is_being_stopped)):
        duration = max(duration, HAND_OVER_TIMEOUT)
    until = ended_at + duration
    return KeptCluster(until=until, released=bool(cluster.released_at)) if observed.now < until else None


def skip_teardown(observed: Observed, decision: Decision) -> Decision:
    """Drops the decision's action while the cluster is kept, or releases the cluster if that has been asked for."""
    kept = decision.status.kept_cluster
    cluster = observed.own_cluster
    if not kept or not cluster:
        return decision
    if _is_resuming(observed, decision.status):
        return replace(decision, action=None, requeue=IMMEDIATELY)
    action = None
    if observed.handing_over and not kept.released:
        action = ReleaseCluster(cluster.uid, observed.site, released_at=observed.now)
    seconds = min((kept.until - observed.now).total_seconds(), _MAX_REQUEUE_SECONDS)
    return replace(decision, action=action, requeue=Requeue(seconds))


def seconds_left_unclaimed(cluster: ClusterState | None, now: datetime) -> float | None:
    """Returns how long a cluster that has no run may still wait for one, or None if it is not ours to delete."""
    if not cluster or not cluster.released_at or cluster.deleting:
        return None
    return max(0, (cluster.released_at + HAND_OVER_TIMEOUT - now).total_seconds())


def _is_resuming(observed: Observed, status: Status) -> bool:
    """Whether an attempt with an edited spec is about to follow the last one of that status."""
    last = status.attempts[-1]
    is_between_attempts = status.phase in (Phase.PENDING, Phase.SUSPENDING) and stage_of(last) is AttemptStage.ENDED
    return is_between_attempts and not observed.settings.suspend and was_edited(observed, last)
