"""Opens an attempt: on a new cluster, on the last attempt's, or on one that an earlier run has released."""

from dataclasses import replace
from datetime import timedelta

from nrl_api.causes import Cause
from nrl_api.spec.root import Spec
from nrl_api.status import Attempt, Phase, Status
from nrl_operator.manifests import memory
from nrl_operator.policy import alternatives, preflight, usage
from nrl_operator.policy.actions import Action, CreateCluster, StopJob
from nrl_operator.policy.cluster_state import ClusterState
from nrl_operator.policy.decision import IMMEDIATELY, POLL, SLOW_POLL, Decision, Requeue
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.readiness import NO_PODS_YET, OLD_PODS_REMAIN
from nrl_operator.policy.spec_changes import spec_hash
from nrl_operator.policy.status import build_status
from nrl_operator.policy.updates import updated

JOB_STOP_GRACE = timedelta(minutes=2)
_JOB_STOP_POLL = Requeue(POLL.seconds / 2)


def new_attempt(observed: Observed, spec: Spec) -> Attempt:
    """Returns the run's next attempt, with a cluster of its own."""
    last = observed.last_attempt
    number = last.number + 1 if last else 1
    return Attempt(
        number=number,
        cluster=number,
        spec_hash=spec_hash(spec),
        started_at=observed.now,
        resumed_from=observed.resume_step,
    )


def begin(observed: Observed, spec: Spec, attempt: Attempt) -> Decision:
    """Records the attempt, and creates its preflight pod or, if it needs none or has passed it, its cluster."""
    if preflight.is_pending(spec, attempt):
        status = build_status(observed, Phase.PENDING, preflight.RUNNING_MESSAGE, attempt)
        return Decision(status, preflight.create_action(observed, spec, attempt), SLOW_POLL)
    # The next reconcile will say the same, which saves a write.
    status = build_status(observed, Phase.PENDING, NO_PODS_YET, attempt)
    return Decision(status, create_cluster_action(observed, spec, attempt, status), SLOW_POLL)


def create_cluster_action(observed: Observed, spec: Spec, attempt: Attempt, status: Status) -> CreateCluster:
    """Returns that action. `status` is the one about to be written, which has the preflight's estimates."""
    return CreateCluster(
        spec=spec.with_alternative(attempt.alternative),
        site=observed.site,
        attempt=attempt.cluster,
        avoided_nodes=tuple(status.avoided_nodes),
        memory_estimate=status.memory_estimate,
        disk_estimate=status.disk_estimate,
    )


def restart(observed: Observed, spec: Spec, last: Attempt) -> Decision:
    """Begins the attempt that follows a failure, once the backoff has passed and the last job is surely over.

    It keeps the cluster, and so the healthy pods, if it can.
    """
    assert last.retry_at

    def wait(reason: str, action: Action | None = None, requeue: Requeue = POLL) -> Decision:
        message = f"{reason}. Attempt {last.number} ended: {last.message}"
        return Decision(build_status(observed, Phase.RECOVERING, message), action, requeue)

    if overdue := usage.past_deadline(observed):
        status = build_status(observed, Phase.FAILED, overdue, updated(last, retry_at=None), Cause.DEADLINE)
        return Decision(status, observed.teardown(), POLL)
    keeps_cluster = _can_keep_cluster(observed, last)
    if not keeps_cluster and observed.holds_pods:
        return wait(OLD_PODS_REMAIN, observed.teardown())
    if _job_may_be_running(observed):
        return wait("Ending its job", StopJob(observed.job_address(last)), _JOB_STOP_POLL)
    if observed.now < last.retry_at:
        return wait(f"Restarting at {last.retry_at:%H:%M:%S} UTC")

    attempt = updated(new_attempt(observed, spec), restart=True, checked=last.checked, alternative=last.alternative)
    if last.cause is Cause.HARDWARE_UNAVAILABLE:
        # The preflight runs again, since its estimates of memory are for one kind of pod.
        alternative = alternatives.following_choice(spec, last)
        attempt = updated(attempt, restart=last.restart, checked=False, alternative=alternative)
    if not keeps_cluster:
        return begin(observed, spec, attempt)
    attempt = updated(attempt, cluster=last.cluster)
    status = build_status(observed, Phase.RECOVERING, "Restarting on the same cluster", attempt)
    return Decision(status, None, IMMEDIATELY)


def _can_keep_cluster(observed: Observed, last: Attempt) -> bool:
    assert last.ended_at
    cluster = observed.own_cluster
    if not cluster or cluster.deleting:
        return False
    if last.cause in (Cause.GPU_FAULT, Cause.START_TIMEOUT, Cause.HARDWARE_UNAVAILABLE):
        return False
    if observed.key_was_replaced or any(pod.reporter_crash for pod in observed.pods):
        return False
    if _has_same_head(observed) and not last.submitted:
        return False  # A submission that timed out may yet start.
    job_will_not_end = _job_may_be_running(observed) and observed.now - last.ended_at > JOB_STOP_GRACE
    return not job_will_not_end


def _job_may_be_running(observed: Observed) -> bool:
    return _has_same_head(observed) and not observed.job.is_over


def _has_same_head(observed: Observed) -> bool:
    """Whether the pod that got the last attempt's job is still there.

    It counts even if Ray has restarted in it: the kubelet reports that late, so the job may have gone to the new Ray.
    """
    return bool(observed.head_pod and not observed.head_pod.ended)


def go_on_in_place(observed: Observed, spec: Spec) -> Decision | None:
    """Begins the attempt of an edited run on the pods that it has kept. Returns None if they are gone or do not fit.

    As in `take_over`, the driver's own checks serve as the preflight.
    """
    cluster = observed.own_cluster
    last = observed.last_attempt
    if not (observed.status.kept_cluster and cluster and last) or cluster.deleting or cluster.released_at:
        return None
    if observed.key_was_replaced or observed.profile_problem or spec.cluster_errors():
        return None
    are_pods_broken = last.cause is Cause.START_TIMEOUT or any(pod.reporter_crash for pod in observed.pods)
    if are_pods_broken or not _fits(observed, spec, cluster):
        return None
    attempt = updated(new_attempt(observed, spec), cluster=last.cluster, checked=True)
    return Decision(build_status(observed, Phase.STARTING, "Resuming on the same pods", attempt), None, IMMEDIATELY)


def take_over(observed: Observed, spec: Spec) -> Decision | None:
    """Begins a new run on the cluster that an earlier run has released. Returns None if there is none that fits.

    Its pods are held already, so the driver's own checks serve as the preflight.
    """
    cluster = observed.released_cluster
    if not cluster or observed.status.attempts or observed.checks_image:
        return None
    if not _fits(observed, spec, cluster):
        return None
    if spec.cluster.compute_domain:  # The pods' ComputeDomain has gone with their run.
        return None
    if not (cluster.run_uid and cluster.attempt and cluster.attempt.isdecimal()):
        return None
    attempt = updated(new_attempt(observed, spec), cluster=int(cluster.attempt), checked=True)
    observed = replace(observed, owner=replace(observed.owner, inherited_uid=cluster.run_uid))
    status = build_status(observed, Phase.STARTING, "Taking over the last run's pods", attempt)
    return Decision(status, None, IMMEDIATELY)


def _fits(observed: Observed, spec: Spec, cluster: ClusterState) -> bool:
    """Whether the cluster's pods are those that the spec needs. Not even their requests can change."""
    return cluster.template_hash == observed.template_hash and memory.sizing_hash(spec) in (None, cluster.sizing_hash)
