"""The life of a run, as a pure function. The package's docstring has the map."""

from dataclasses import replace
from typing import assert_never

from nrl_api.errors import one_line
from nrl_api.spec.root import Spec
from nrl_api.status import MAX_PROBLEMS, Attempt, Phase
from nrl_operator.policy import (
    autoscaling,
    cluster_reuse,
    dead_nodes,
    housekeeping,
    reopening,
    sandboxes,
    source_run,
    start_attempt,
    start_deadline,
    sweeps,
    usage,
)
from nrl_operator.policy.actions import DeleteCluster, DeleteRun
from nrl_operator.policy.decision import IMMEDIATELY, POLL, SLOW_POLL, Decision, Requeue
from nrl_operator.policy.finish_attempt import reject_run
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.provisioning import decide_provisioning
from nrl_operator.policy.readiness import OLD_PODS_REMAIN
from nrl_operator.policy.running import decide_running
from nrl_operator.policy.spec_changes import user_wants_stop, was_edited
from nrl_operator.policy.stages import AttemptStage, stage_of
from nrl_operator.policy.status import build_status
from nrl_operator.policy.updates import updated

_CANNOT_RESUME = "Could not resume: "


def decide(observed: Observed) -> Decision:
    """Returns the run's next status, at most one action besides that on its sandboxes, and when to reconcile again."""
    observed = dead_nodes.with_pods_given_up(observed)
    observed = source_run.with_source_directory(observed)
    observed = sweeps.with_standing(observed)
    observed = autoscaling.with_size_decided(observed)
    decision = _decide_by_stage(start_deadline.with_clock_updated(observed))
    decision = cluster_reuse.skip_teardown(observed, decision)
    decision = housekeeping.add_to(decision, observed)
    if isinstance(decision.action, DeleteCluster):
        return decision
    return replace(decision, sandboxes=sandboxes.sync_action(replace(observed, status=decision.status)))


def _decide_by_stage(observed: Observed) -> Decision:
    phase = observed.status.phase
    if phase and phase.ended:
        return _reopen(observed) if reopening.is_resumed(observed, phase) else _decide_finished(observed, phase)

    spec = observed.spec
    attempt = observed.last_attempt
    if attempt is None:
        return _decide_idle(observed, spec) if spec else _decide_invalid_spec(observed)

    match stage := stage_of(attempt):
        case AttemptStage.SUBMITTING | AttemptStage.LOADING | AttemptStage.TRAINING | AttemptStage.STOPPING:
            return decide_running(observed, attempt)  # The job has its own copy of the spec, so ours may be invalid.
        case AttemptStage.PROVISIONING | AttemptStage.QUEUED | AttemptStage.GANG_BACKOFF:
            return decide_provisioning(observed, spec, attempt) if spec else _decide_invalid_spec(observed)
        case AttemptStage.AWAITING_RETRY:
            return _decide_awaiting_retry(observed, spec, attempt) if spec else _decide_invalid_spec(observed)
        case AttemptStage.ENDED:
            return _decide_idle(observed, spec) if spec else _decide_invalid_spec(observed)
        case _:
            assert_never(stage)


def _reopen(observed: Observed) -> Decision:
    """Takes an ended run back among the idle ones. The next reconcile reads its profile anew, and begins an attempt."""
    observed = observed.with_status(retries=None, avoided_nodes=[], problems=[])
    return Decision(build_status(observed, Phase.PENDING, "Resuming"), None, IMMEDIATELY)


def _decide_finished(observed: Observed, phase: Phase) -> Decision:
    """Frees the pods of a run that has succeeded or failed, and deletes the run after its TTL."""
    status = updated(observed.status, observed_generation=observed.generation)
    if observed.spec:
        status = updated(status, ended_spec=reopening.after_edit(status.ended_spec, observed.spec, phase))
    if observed.status.observed_generation != observed.generation:
        problems = [problem for problem in status.problems if not problem.startswith(_CANNOT_RESUME)]
        if not observed.spec:
            problems.insert(0, one_line(_CANNOT_RESUME + observed.spec_error))
        status = updated(status, problems=problems[:MAX_PROBLEMS])
    if status.kept_cluster:
        status = updated(status, kept_cluster=cluster_reuse.kept_cluster(observed, status))
        status = updated(status, usage=usage.account(observed, status))
    if observed.holds_pods or observed.preflights:
        return Decision(status, observed.teardown(), SLOW_POLL)

    ttl_seconds = observed.settings.ttl_seconds_after_finished
    if ttl_seconds is None or observed.applied_by:
        return Decision(status)
    end_times = [
        condition.last_transition_time
        for condition in status.conditions
        if condition.type in ("Complete", "Failed") and condition.status == "True"
    ]
    ended_at = max(end_times, default=observed.now)
    seconds_left = ttl_seconds - (observed.now - ended_at).total_seconds()
    if seconds_left > 0:
        return Decision(status, None, Requeue(seconds_left))
    if phase is Phase.SUCCEEDED and source_run.is_awaited(observed):
        return Decision(status, None, SLOW_POLL)
    return Decision(status, DeleteRun())


def _decide_invalid_spec(observed: Observed) -> Decision:
    """Fails the run, unless it has checkpoints to resume from once the spec is mended."""
    if observed.open_attempt or not observed.status.checkpoints:
        return reject_run(observed, observed.spec_error)
    message = _CANNOT_RESUME + observed.spec_error
    if observed.holds_pods:
        return Decision(build_status(observed, Phase.SUSPENDING, message), observed.teardown(), SLOW_POLL)
    return Decision(build_status(observed, Phase.SUSPENDED, message))


def _decide_awaiting_retry(observed: Observed, spec: Spec, last: Attempt) -> Decision:
    """Goes ahead with the retry that `retry.after_failure` has granted, unless the user has stopped the run."""
    if not user_wants_stop(observed, last):
        return start_attempt.restart(observed, spec, last)
    cancelled = updated(last, retry_at=None, ended_generation=None)
    status = build_status(cluster_reuse.mark_reusable(observed, last), Phase.SUSPENDING, OLD_PODS_REMAIN, cancelled)
    return Decision(status, observed.teardown(), POLL)


def _decide_idle(observed: Observed, spec: Spec) -> Decision:
    """Begins an attempt of a new or resumed run, or says why it stays as it is."""
    last = observed.last_attempt
    failure = None  # The last attempt's, unless the user has edited the run since.
    if last and last.outcome == "Failed" and last.ended_generation == observed.generation:
        failure = None if was_edited(observed, last) else last.message

    if observed.holds_pods:
        may_go_on = not (spec.suspend or failure or sweeps.why_waiting(observed, spec))
        if may_go_on and (decision := start_attempt.go_on_in_place(observed, spec)):
            return decision
        if not spec.suspend:
            observed = observed.with_status(kept_cluster=None)
        phase = Phase.SUSPENDING if spec.suspend or failure else Phase.PENDING
        return Decision(build_status(observed, phase, OLD_PODS_REMAIN), observed.teardown(), SLOW_POLL)
    if spec.suspend:
        message = last.message if last and last.message else "Created with spec.suspend"
        if observed.status.sweep and observed.status.sweep.stopped:
            message = observed.status.sweep.stopped
        return Decision(build_status(observed, Phase.SUSPENDED, message), None, _while_awaiting_source(observed, spec))
    if observed.profile_problem and not failure:
        return Decision(build_status(observed, Phase.PENDING, observed.profile_problem), None, SLOW_POLL)

    spec_problems = "" if observed.checks_image else "; ".join(spec.cluster_errors())
    if failure or (spec_problems and observed.resume_step is not None):
        message = f"{_CANNOT_RESUME}{failure or spec_problems}. Mend it with kubectl nrl resume, or in its manifest"
        return Decision(build_status(observed, Phase.SUSPENDED, message))
    if spec_problems:
        return reject_run(observed, spec_problems)

    match source_run.look_up(observed, spec):
        case source_run.NotYet(message):
            return Decision(build_status(observed, Phase.PENDING, message), None, SLOW_POLL)
        case source_run.Never(message):
            return reject_run(observed, message)
    if decision := start_attempt.take_over(observed, spec):
        return decision
    if turn := sweeps.why_waiting(observed, spec):
        return Decision(build_status(observed, Phase.QUEUED, turn), None, SLOW_POLL)
    return start_attempt.begin(observed, spec, start_attempt.new_attempt(observed, spec))


def _while_awaiting_source(observed: Observed, spec: Spec) -> Requeue | None:
    """Keeps a stopped run looking for the run of its `model.fromRun`, whose TTL waits until that is found."""
    return SLOW_POLL if isinstance(source_run.look_up(observed, spec), source_run.NotYet) else None
