"""Pods that outlast their run, and how the next run of that name takes them over.

`launch --replace` annotates the old run, which releases its RayCluster. It then deletes that run and creates the new
one, which adopts the cluster. One that nobody adopts is deleted.
"""

from dataclasses import replace
from datetime import datetime, timedelta

from nrl_api.causes import Cause
from nrl_api.spec.root import Spec
from nrl_api.status import Attempt, KeptCluster, Phase, Status
from nrl_operator.policy.observed import Action, ClusterState, Decision, Observed

HAND_OVER = timedelta(minutes=2)
_LONGEST_SLEEP_SECONDS = 300  # The usage goes on counting.


def offer(observed: Observed, attempt: Attempt) -> Observed:
    """Lets the cluster of the last attempt be kept, if it is sound and surely runs nothing."""
    idle = attempt.submitted and observed.job.over if attempt.head else observed.handing_over
    sound = attempt.cause not in (Cause.GPU_FAULT, Cause.DEADLINE)
    state = KeptCluster(until=observed.now) if idle and sound else None
    return replace(observed, status=observed.status.model_copy(update={"kept_cluster": state}))


def kept(observed: Observed, status: Status) -> KeptCluster | None:
    """For `status`, which is about to be written. Only an `offer` can begin the keeping."""
    spec = observed.spec
    cluster = observed.own_cluster
    ended_at = status.attempts[-1].ended_at if status.attempts else None
    if not (observed.status.kept_cluster and ended_at and isinstance(spec, Spec) and cluster and not cluster.deleting):
        return None
    finished = bool(status.phase and status.phase.ended)
    time = timedelta(seconds=spec.keep_cluster_seconds or 0) if finished else timedelta()
    if observed.handing_over and (finished or (spec.suspend and status.phase is Phase.SUSPENDING)):
        time = max(time, HAND_OVER)
    until = ended_at + time
    return KeptCluster(until=until, released=bool(cluster.released_at)) if observed.now < until else None


def spare(observed: Observed, decision: Decision) -> Decision:
    """Takes the place of the tearing down."""
    if not (state := decision.status.kept_cluster):
        return decision
    action = Action.RELEASE_CLUSTER if observed.handing_over and not state.released else None
    seconds = min((state.until - observed.now).total_seconds(), _LONGEST_SLEEP_SECONDS)
    return replace(decision, action=action, requeue_seconds=seconds)


def seconds_left_unclaimed(cluster: ClusterState | None, now: datetime) -> float | None:
    """For a cluster without a run. None if it is not ours to delete."""
    if not cluster or not cluster.released_at or cluster.deleting:
        return None
    return max(0, (cluster.released_at + HAND_OVER - now).total_seconds())
