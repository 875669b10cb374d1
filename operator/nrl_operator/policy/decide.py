"""The life of a run, as a pure function."""

from dataclasses import replace

from nrl_api.causes import Cause
from nrl_api.spec.root import Spec
from nrl_api.status import Attempt, Head, Phase
from nrl_operator.policy import cluster_reuse, preflight, queueing, services, start_deadline, stuck_pods, usage
from nrl_operator.policy.attempt_result import ending, stop_reason
from nrl_operator.policy.finalize import finalize
from nrl_operator.policy.finish_attempt import conclude
from nrl_operator.policy.observed import (
    POLL_SECONDS,
    QUIET_SECONDS,
    WAIT_SECONDS,
    Action,
    AttemptResult,
    Decision,
    JobPhase,
    Observed,
)
from nrl_operator.policy.start_attempt import begin, new_attempt, recovering, spec_hash, take_over


def decide(observed: Observed) -> Decision:
    decision = cluster_reuse.spare(observed, _next(start_deadline.with_clock_updated(observed)))
    if observed.offered and not decision.status.pod_uid:  # It does not fit, and holds the name.
        return replace(decision, action=Action.DELETE_CLUSTER, requeue_seconds=POLL_SECONDS)
    if observed.stranded:  # First, since KubeRay replaces no pod that still exists.
        return replace(decision, action=Action.REMOVE_STRANDED, requeue_seconds=POLL_SECONDS)
    if observed.pods_under_notice:  # Karpenter would not evict them, since they ask not to be disrupted.
        return replace(decision, action=Action.VACATE_NODES, requeue_seconds=POLL_SECONDS)
    if not decision.action and preflight.has_leftovers(observed, decision.status):
        return replace(decision, action=Action.DELETE_PREFLIGHTS, requeue_seconds=POLL_SECONDS)
    # A save is asked for until it is done, which may take the very replicas that are wanted.
    if decision.action in (None, Action.REQUEST_SAVE):
        decided = replace(observed, status=decision.status)
        if _needs_scaling(decided):
            return replace(decision, action=Action.SCALE)
        if not decision.action and (services.missing(decided) or services.surplus(decided)):
            return replace(decision, action=Action.SYNC_SERVICES)
        if not decision.action and _lacks_its_token(decided):
            return replace(decision, action=Action.RESTORE_TOKEN)
    return decision


def _next(observed: Observed) -> Decision:
    spec = observed.spec
    attempt = observed.attempt
    status = observed.status
    if status.phase and status.phase.ended:
        return _finished(observed)
    if attempt and attempt.head:
        return _running(observed, attempt)
    if isinstance(spec, str):
        if status.checkpoints and not attempt:
            return _unreadable(observed, spec)
        return _refused(observed, spec)
    return _starting(observed, spec, attempt) if attempt else _between_attempts(observed, spec)


def _finished(observed: Observed) -> Decision:
    status = observed.status.model_copy(update={"observed_generation": observed.generation})
    if status.kept_cluster:
        status = status.model_copy(update={"kept_cluster": cluster_reuse.kept(observed, status)})
        status = status.model_copy(update={"usage": usage.account(observed, status)})
    if observed.own_cluster or observed.pods or observed.preflights:
        return Decision(status, observed.tear_down, WAIT_SECONDS)
    ttl = observed.spec.ttl_seconds_after_finished if isinstance(observed.spec, Spec) else None
    if ttl is None or observed.applied_by:
        return Decision(status)
    ends = (
        c.last_transition_time for c in status.conditions if c.type in ("Complete", "Failed") and c.status == "True"
    )
    left = ttl - (observed.now - max(ends, default=observed.now)).total_seconds()
    return Decision(status, None, left) if left > 0 else Decision(status, Action.DELETE_RUN)


def _unreadable(observed: Observed, problem: str) -> Decision:
    message = f"Could not resume: {problem}"
    if observed.own_cluster or observed.pods:
        return Decision(finalize(observed, Phase.SUSPENDING, message), observed.tear_down, WAIT_SECONDS)
    return Decision(finalize(observed, Phase.SUSPENDED, message))


def _between_attempts(observed: Observed, spec: Spec) -> Decision:
    status = observed.status
    last = observed.last_attempt
    if last and last.retry_at and not _told_to_stop(observed, last):
        return recovering(observed, spec, last)
    if last and last.retry_at:
        called_off = last.model_copy(update={"retry_at": None, "ended_generation": None})
        status = finalize(
            cluster_reuse.offer(observed, last), Phase.SUSPENDING, "Waiting for the old pods to go", called_off
        )
        return Decision(status, observed.tear_down, POLL_SECONDS)
    obstacles = "" if observed.checks_image else "; ".join(spec.cluster_errors())
    failed = (
        last.message if last and last.outcome == "Failed" and last.ended_generation == observed.generation else None
    )
    if observed.own_cluster or observed.pods:
        phase = Phase.SUSPENDING if spec.suspend or failed else Phase.PENDING
        return Decision(finalize(observed, phase, "Waiting for the old pods to go"), observed.tear_down, WAIT_SECONDS)
    if spec.suspend:
        message = last.message if last else None
        return Decision(finalize(observed, Phase.SUSPENDED, message or "Created with spec.suspend"))
    if observed.profile_problem and not failed:
        return Decision(finalize(observed, Phase.PENDING, observed.profile_problem), None, WAIT_SECONDS)
    if failed or (obstacles and observed.kept_step is not None):
        message = f"Could not resume: {failed or obstacles}. Stop the run, mend it, and resume it"
        return Decision(finalize(observed, Phase.SUSPENDED, message))
    if obstacles:
        return _refused(observed, obstacles)
    return take_over(observed, spec) or begin(observed, spec, new_attempt(observed, spec))


def _checking(observed: Observed, spec: Spec, attempt: Attempt) -> Decision:
    pod = observed.preflight
    if not pod:
        return _try_again(observed, Action.CREATE_PREFLIGHT)
    if not pod.exit:
        lost = Action.DELETE_PREFLIGHTS if pod.gone and not pod.deleting else None  # Evicted: that is no verdict.
        return Decision(finalize(observed, Phase.PENDING, preflight.waiting(pod, observed.warning)), lost, WAIT_SECONDS)
    if pod.exit.code != 0 or observed.checks_image:
        return conclude(observed, attempt, preflight.ending(pod.exit))
    return begin(observed, spec, attempt.model_copy(update={"checked": True}))


def _try_again(observed: Observed, action: Action) -> Decision:
    """Without a new refusal the message stays, or each try would wipe out the reason why the last one failed."""
    message = observed.refusal.message if observed.refusal else observed.status.message or ""
    return Decision(finalize(observed, Phase.PENDING, message), action, WAIT_SECONDS)


def _starting(observed: Observed, spec: Spec, attempt: Attempt) -> Decision:
    cluster = observed.own_cluster
    refusal = observed.refusal
    if _told_to_stop(observed, attempt):
        return conclude(observed, attempt, AttemptResult("Stopped", None, "Stopped before training began"))
    if refusal and refusal.permanent:
        return _refused(observed, refusal.message)
    if overdue := usage.past_deadline(observed):
        return conclude(observed, attempt, AttemptResult("Failed", Cause.DEADLINE, overdue))
    paused = queueing.resting(observed, attempt) or queueing.queued(observed, attempt)
    if paused and not observed.key_was_replaced:
        return paused
    if late := ending(observed, attempt):
        return conclude(observed, attempt, late)
    if preflight.is_needed(spec) and not attempt.checked:
        return _checking(observed, spec, attempt)
    if not cluster and not observed.pods:
        return _try_again(observed, Action.CREATE_CLUSTER)
    if not cluster or cluster.deleting or cluster.attempt != str(attempt.cluster):
        status = finalize(observed, Phase.PENDING, "Waiting for the old pods to go")
        return Decision(status, observed.tear_down, WAIT_SECONDS)
    if cluster.released_at:
        message = refusal.message if refusal else observed.status.message or ""
        return Decision(finalize(observed, Phase.STARTING, message), Action.ADOPT_CLUSTER, POLL_SECONDS)
    if waiting := queueing.waiting(observed, spec, attempt):
        return waiting
    head = next(pod for pod in observed.pods if pod.role == "head" and pod.ready)
    facts = {"head": Head(uid=head.uid, restarts=head.restarts), "trainers": observed.trainers, "partial_since": None}
    status = finalize(observed, Phase.STARTING, "Submitting the job", attempt.model_copy(update=facts))
    return Decision(status, Action.SUBMIT, POLL_SECONDS)


def _running(observed: Observed, attempt: Attempt) -> Decision:
    job = observed.job
    summary = observed.summary
    status = observed.status
    if job.phase in (JobPhase.ACTIVE, JobPhase.ENDED):
        attempt = attempt.model_copy(update={"submitted": True})
    if began := summary and (summary.progress or summary.running):
        step = summary.progress.step if summary and summary.progress else None
        attempt = attempt.model_copy(update={"step": step, "training_at": attempt.training_at or observed.now})
    reason = stop_reason(observed) if not attempt.cause else None
    if reason and not attempt.stop_requested_at:
        attempt = attempt.model_copy(update={"cause": reason.cause, "message": reason.message, "node": reason.node})
    if not attempt.stop_requested_at and (reason or _told_to_stop(observed, attempt)):
        attempt = attempt.model_copy(update={"stop_requested_at": observed.now})
    if result := ending(observed, attempt):
        return conclude(observed, attempt, result, stopped=_told_to_stop(observed, attempt))
    if observed.refusal and observed.refusal.permanent and not attempt.submitted:
        return conclude(observed, attempt, AttemptResult("Failed", Cause.BAD_SETUP, observed.refusal.message))

    phase = status.phase or Phase.STARTING
    message = status.message or ""
    action = None
    if attempt.stop_requested_at:
        if attempt.cause is not Cause.DEADLINE:
            phase = Phase.RECOVERING if attempt.cause and not _told_to_stop(observed, attempt) else Phase.SUSPENDING
        doing = (
            "Waiting for the program to end"
            if _is_program(observed)
            else "Saving a checkpoint of the last finished step"
        )
        message = ". ".join(filter(None, [attempt.message, doing]))
        action = Action.REQUEST_STOP
    elif job.phase is JobPhase.MISSING or (observed.refusal and not attempt.submitted):
        message = observed.refusal.message if observed.refusal else message
        action = Action.SUBMIT
    elif job.phase is JobPhase.ENDED:
        message = "The trainer has ended; waiting for its pods to show why"
    elif observed.head and (trouble := stuck_pods.reporter_trouble(observed.head)):
        message = f"{trouble}, so the status stands still. Training goes on"
    elif job.phase is JobPhase.UNKNOWN and not (summary and summary.message):
        message = f"Waiting for the head pod to answer the operator: {job.message}"
    elif summary and summary.message:
        phase = Phase.RUNNING if began else Phase.STARTING
        message = summary.message
        if services.missing(observed):  # The message stays, or each try would wipe out why the last one failed.
            message = observed.refusal.message if observed.refusal else status.message or message
        if obstacle := _refused_scaling(observed):
            message = f"{message}. Not scaled: {obstacle}"
        if pause := next(iter(summary.paused), None):
            message = f"{pause.who} is paused at {pause.where}; attach with kubectl nrl debug {observed.owner.name}"
        action = Action.REQUEST_SAVE if summary.progress and _wants_a_save(observed) else None
    quiet = phase is Phase.RUNNING and job.phase is JobPhase.ACTIVE and not action
    seconds = POLL_SECONDS / 4 if observed.handing_over else QUIET_SECONDS if quiet else POLL_SECONDS
    return Decision(finalize(observed, phase, message, attempt), action, seconds)


def _is_program(observed: Observed) -> bool:
    return isinstance(observed.spec, Spec) and bool(observed.spec.entrypoint)


def _wants_a_save(observed: Observed) -> bool:
    if _is_program(observed):
        return False
    answer = (observed.summary.save_answer if observed.summary else None) or observed.status.save_answer
    return bool(observed.save_request) and observed.save_request != (answer.request if answer else None)


def _lacks_its_token(observed: Observed) -> bool:
    """Whether a pod cannot start because someone has deleted the run's Secret."""
    missing = f'secret "{observed.token_secret}" not found'
    return bool(observed.attempt) and any(missing in (pod.problem or "") for pod in observed.pods)


def _needs_scaling(observed: Observed) -> bool:
    attempt = observed.attempt
    cluster = observed.own_cluster
    if not (attempt and cluster) or observed.queue:
        return False  # Kueue would delete all pods of a cluster that changes its size.
    current = not cluster.deleting and not _told_to_stop(observed, attempt)
    return current and _replicas_changed(observed) and not _refused_scaling(observed)


def _replicas_changed(observed: Observed) -> bool:
    """Whether the spec asks for another number of rollout pods than the cluster has."""
    spec = observed.spec
    cluster = observed.own_cluster
    if not (cluster and isinstance(spec, Spec) and spec.cluster.rollout):
        return False
    return cluster.rollout_replicas not in (None, spec.cluster.rollout.replicas)


def _refused_scaling(observed: Observed) -> str | None:
    """Why the run keeps its size. `kubectl scale` gets past the limits that are checked as a run begins."""
    if not (isinstance(observed.spec, Spec) and _replicas_changed(observed)):
        return None
    return next(iter(observed.spec.cluster_errors()), None)


def _told_to_stop(observed: Observed, attempt: Attempt) -> bool:
    """A changed spec means that the run was stopped, edited and resumed between two looks."""
    spec = observed.spec
    return isinstance(spec, Spec) and (spec.suspend or spec_hash(spec) != attempt.spec_hash)


def _refused(observed: Observed, message: str) -> Decision:
    if observed.attempt:
        return conclude(observed, observed.attempt, AttemptResult("Failed", Cause.BAD_INPUT, message))
    return Decision(finalize(observed, Phase.FAILED, message, cause=Cause.BAD_INPUT), observed.tear_down, POLL_SECONDS)
