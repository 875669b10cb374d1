"""Adds rollout pods while the trainer waits for the engines, and removes them while the engines wait.

The extra pods are a worker group of their own. Its size is in `status.rolloutScaling`, and `scale_action` brings the
RayCluster to it. Each decision rests on steps that had the present number of engines, so one change is measured before
the next. A pod is removed only if the wait that is predicted without it is well below the wait that would add it again.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

from nrl_api.spec.cluster import RolloutPods
from nrl_api.status import IdleTime, RolloutScaling
from nrl_operator.manifests.objects import EXTRA_ROLLOUT_GROUP
from nrl_operator.policy.actions import ScaleRollout
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.pod_state import PodState
from nrl_operator.policy.scaling import surplus_pods
from nrl_operator.policy.stages import AttemptStage, stage_of

# Shares of the time in which the trainer waits for rollouts.
_LONG_WAIT = 0.2
_INTENDED_WAIT = 0.15
_SHORT_WAIT = 0.1
# The engines' busy time over that wait. Below these, the wait is for something else, such as tools.
_ENGINES_CAUSE_WAIT = 0.7
_ENGINES_DO_NOT_CAUSE_WAIT = 0.5
# Steps that are within these ratios of their time before the last pods were added did not gain from them.
_UNCHANGED_STEP_TIME = (0.97, 1.2)
_MIN_STEPS = 3
_MIN_SECONDS = 20
_SHRINK_DELAY = timedelta(minutes=1)  # After any change.
_PLACEMENT_TIMEOUT = timedelta(minutes=15)  # Enough for a cloud to start a node.
_GROWTH_DELAY = timedelta(minutes=15)  # After a pod did not start in that time.
_DID_NOT_START = "Gave up on the extra pods that did not start"
NOT_ELASTIC = (
    "No pods are added, since the run's queue admitted it at a fixed size; "
    "Kueue needs the feature gate ElasticJobsViaWorkloadSlices"
)


class _Change(NamedTuple):
    extra_pods: int
    reason: str
    step_seconds: float | None = None  # Before it, if it adds pods.


def with_size_decided(observed: Observed) -> Observed:
    """Returns the same observation, whose status has the number of extra pods that the run should have now."""
    rollout_pods = observed.settings.cluster.rollout
    scaling = observed.status.rollout_scaling
    if not (rollout_pods and rollout_pods.max_replicas):
        return observed.with_status(rollout_scaling=None) if scaling and observed.spec else observed
    change = _next_change(observed, rollout_pods, scaling)
    if not change or (scaling and (change.extra_pods, change.reason) == (scaling.extra_pods, scaling.reason)):
        return observed
    return observed.with_status(rollout_scaling=RolloutScaling(**change._asdict(), changed_at=observed.now))


def scale_action(observed: Observed) -> ScaleRollout | None:
    """Returns the action that gives the RayCluster the extra pods of the status, if it has another number."""
    cluster = observed.own_cluster
    scaling = observed.status.rollout_scaling
    wanted = scaling.extra_pods if scaling else 0
    if not cluster or cluster.deleting or not cluster.extra_group or cluster.extra_group.replicas == wanted:
        return None
    pods = [pod for pod in observed.pods if pod.is_extra]
    return ScaleRollout(cluster.uid, wanted, surplus_pods(pods, wanted), EXTRA_ROLLOUT_GROUP, cluster.extra_group.index)


def _next_change(observed: Observed, pods: RolloutPods, scaling: RolloutScaling | None) -> _Change | None:
    extra_pods = scaling.extra_pods if scaling else 0
    cluster = observed.own_cluster
    attempt = observed.watched_attempt
    if not (cluster and attempt) or cluster.deleting or cluster.suspended:
        return _Change(0, "Removed the extra pods, since the run stopped training") if extra_pods else None
    if observed.queue and not cluster.is_elastic:
        return _Change(0, NOT_ELASTIC)
    assert pods.max_replicas
    room = max(0, pods.max_replicas - pods.replicas)
    if extra_pods > room:
        return _Change(room, "Removed extra pods, since cluster.rollout.replicas has risen")

    is_training = stage_of(attempt) is AttemptStage.TRAINING
    placed_pods = sum(pod.is_extra and pod.scheduled and not pod.gone for pod in observed.pods)
    # Under Kueue, a request that waits for quota also holds back the replacements of the run's other pods.
    if placed_pods < extra_pods and not is_training:
        return _Change(placed_pods, "Gave up on the extra pods that got no node")
    present_pods = [pod for pod in observed.pods if pod.is_extra and not pod.gone]
    if overdue_pods := [pod for pod in present_pods if _is_overdue(pod, observed.now)]:
        remaining_pods = len(present_pods) - len(overdue_pods)
        return _Change(remaining_pods, _DID_NOT_START) if remaining_pods < extra_pods else None

    idle = observed.summary.progress.idle if observed.summary and observed.summary.progress else None
    if not is_training or not idle or idle.steps < _MIN_STEPS or idle.seconds < _MIN_SECONDS:
        return None
    engines_per_pod = pods.gpus // observed.settings.rollout.tensor_parallel if pods.gpus else 1
    measured_extra_pods = idle.engines // engines_per_pod - pods.replicas
    may_shrink = bool(scaling and extra_pods and observed.now - scaling.changed_at >= _SHRINK_DELAY)
    if measured_extra_pods < extra_pods and may_shrink and idle.waiting_for_rollouts < _SHORT_WAIT:
        return _Change(max(0, measured_extra_pods), "Gave up on the extra pods that had not come, as none is needed")
    if measured_extra_pods != extra_pods:
        return None

    size = pods.replicas + extra_pods
    pods_at_once = max(1, size // 4)
    overlaps = bool(observed.settings.rollout.max_staleness)
    has_just_given_up = (
        scaling and scaling.reason == _DID_NOT_START and observed.now < scaling.changed_at + _GROWTH_DELAY
    )
    if extra_pods < room and not has_just_given_up and _would_gain(idle, scaling):
        added = min(pods_at_once, room - extra_pods)
        if overlaps:  # A few more pods can then end the wait altogether, and one too many would be removed again.
            enough = size * (1 - _INTENDED_WAIT) / max(0.01, 1 - idle.waiting_for_rollouts)
            added = min(added, max(1, int(enough - size)))
        waited = f"{idle.waiting_for_rollouts:.0%}"
        reason = f"Grew from {size} to {size + added} pods, since the trainer waited for rollouts {waited} of the time"
        return _Change(extra_pods + added, reason, round(idle.seconds / idle.steps, 3))
    for removed in range(min(pods_at_once, extra_pods) if may_shrink else 0, 0, -1):
        if _can_do_without(idle, slowdown=size / (size - removed), overlaps=overlaps):
            reason = f"Shrank from {size} to {size - removed} pods, since the engines were idle {idle.rollout:.0%}"
            return _Change(extra_pods - removed, f"{reason} of the time")
    return None


def _is_overdue(pod: PodState, now: datetime) -> bool:
    """Whether a pod has had its time to get a node and to start, and has not."""
    is_stuck = not pod.ready and (not pod.started or bool(pod.problem))
    return is_stuck and now - (pod.created_at or now) > _PLACEMENT_TIMEOUT


def _would_gain(idle: IdleTime, scaling: RolloutScaling | None) -> bool:
    """Whether the trainer waits long for busy engines, and the last pods that were added have shortened the steps."""
    wait = idle.waiting_for_rollouts
    if wait < _LONG_WAIT or _busy_share(idle) < _ENGINES_CAUSE_WAIT * wait:
        return False
    if not (scaling and scaling.step_seconds):
        return True
    low, high = _UNCHANGED_STEP_TIME  # As when the longest completion decides a step's time.
    return not low <= idle.seconds / idle.steps / scaling.step_seconds <= high


def _can_do_without(idle: IdleTime, *, slowdown: float, overlaps: bool) -> bool:
    """Whether `_would_gain` would be far from true if each engine had `slowdown` times its work."""
    busy = _busy_share(idle)
    spare_time = 1 - busy if overlaps else 0.0
    added_wait = max(0.0, busy * (slowdown - 1) - spare_time)
    wait = idle.waiting_for_rollouts + added_wait
    return wait / (1 + added_wait) < _SHORT_WAIT or busy * slowdown < _ENGINES_DO_NOT_CAUSE_WAIT * wait


def _busy_share(idle: IdleTime) -> float:
    return 1 - (idle.rollout or 0.0)
