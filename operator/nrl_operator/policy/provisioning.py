"""An attempt before it has a job: its preflight, the creation of its cluster, and the wait for its pods."""

from nrl_api.causes import Cause
from nrl_api.spec.root import Spec
from nrl_api.status import MAX_SPOT_NODES, Attempt, Head, Phase
from nrl_operator.policy import alternatives, preflight, queueing, start_attempt, usage
from nrl_operator.policy.actions import AdoptCluster, DeletePreflights, SubmitJob
from nrl_operator.policy.attempt_result import STOPPED_BEFORE_TRAINING, AttemptResult
from nrl_operator.policy.decision import POLL, SLOW_POLL, Decision
from nrl_operator.policy.failure_detection import detect_result
from nrl_operator.policy.finish_attempt import finish_attempt, reject_run
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.readiness import OLD_PODS_REMAIN
from nrl_operator.policy.spec_changes import user_wants_stop
from nrl_operator.policy.status import build_status, error_or_last_message
from nrl_operator.policy.updates import updated


def decide_provisioning(observed: Observed, spec: Spec, attempt: Attempt) -> Decision:
    """Ends the attempt if it must end, and otherwise takes it one step closer to its job."""
    if user_wants_stop(observed, attempt):
        return finish_attempt(observed, attempt, STOPPED_BEFORE_TRAINING)
    if observed.action_error and observed.action_error.permanent:
        return reject_run(observed, observed.action_error.message)
    if overdue := usage.past_deadline(observed):
        return finish_attempt(observed, attempt, AttemptResult("Failed", Cause.DEADLINE, overdue))

    attempt = alternatives.with_wait_recorded(observed, spec, attempt)
    if result := alternatives.result_if_overdue(observed, spec, attempt):
        return finish_attempt(observed, attempt, result)
    observed = observed.with_status(attempts=[*observed.status.attempts[:-1], attempt])

    waiting = queueing.decide_gang_backoff(observed, attempt) or queueing.decide_queued(observed, attempt)
    if waiting and not observed.key_was_replaced:
        return waiting
    if result := detect_result(observed, attempt):
        return finish_attempt(observed, attempt, result)

    if preflight.is_pending(spec, attempt):
        return _decide_preflight(observed, spec, attempt)
    if decision := _acquire_cluster(observed, spec, attempt):
        return decision
    if decision := queueing.wait_for_pods(observed, spec, attempt):
        return decision
    return _submit(observed, spec, attempt)


def _decide_preflight(observed: Observed, spec: Spec, attempt: Attempt) -> Decision:
    pod = observed.preflight_pod
    if not pod:
        status = build_status(observed, Phase.PENDING, error_or_last_message(observed))
        return Decision(status, preflight.create_action(observed, spec, attempt), SLOW_POLL)
    if not pod.exit:
        status = build_status(observed, Phase.PENDING, preflight.waiting_message(pod, observed.warning))
        was_evicted = pod.gone and not pod.deleting  # That says nothing of the run, so another pod takes its place.
        return Decision(status, DeletePreflights(observed.preflights) if was_evicted else None, SLOW_POLL)
    if pod.exit.code != 0 or observed.checks_image:
        return finish_attempt(observed, attempt, preflight.result_of(pod.exit))
    return start_attempt.begin(observed, spec, updated(attempt, checked=True))


def _acquire_cluster(observed: Observed, spec: Spec, attempt: Attempt) -> Decision | None:
    """Creates or adopts the attempt's RayCluster. Returns None once it has one."""
    cluster = observed.own_cluster
    if not observed.holds_pods:
        status = build_status(observed, Phase.PENDING, error_or_last_message(observed))
        return Decision(status, start_attempt.create_cluster_action(observed, spec, attempt, status), SLOW_POLL)
    if not cluster or cluster.deleting or not cluster.serves(attempt):
        return Decision(build_status(observed, Phase.PENDING, OLD_PODS_REMAIN), observed.teardown(), SLOW_POLL)
    if cluster.released_at:
        status = build_status(observed, Phase.STARTING, error_or_last_message(observed))
        return Decision(status, AdoptCluster(cluster.uid, spec, observed.site), POLL)
    return None


def _submit(observed: Observed, spec: Spec, attempt: Attempt) -> Decision:
    """Records which pods get the job, so that the loss of any of them shows later."""
    head_pod = next(pod for pod in observed.pods if pod.role == "head" and pod.ready)
    attempt = updated(
        attempt,
        head=Head(uid=head_pod.uid, restarts=head_pod.restarts),
        trainers=observed.trainers_hash,
        spot_nodes=observed.needed_spot_nodes[:MAX_SPOT_NODES] or None,
        partial_since=None,
    )
    status = build_status(observed, Phase.STARTING, "Submitting the job", attempt)
    action = SubmitJob(
        observed.job_address(attempt), spec.with_alternative(attempt.alternative), attempt.number, observed.cluster_id
    )
    return Decision(status, action, POLL)
