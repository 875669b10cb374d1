"""The one place where a status is put together, from the last status and what has been observed since."""

from nrl_api.causes import Cause
from nrl_api.errors import one_line
from nrl_api.protocol import known_faults
from nrl_api.protocol.events import AttemptSummary
from nrl_api.protocol.progress import first_and_latest
from nrl_api.status import (
    MAX_ADJUSTMENTS,
    MAX_ATTEMPTS,
    MAX_CHECKPOINTS,
    MAX_PAUSES,
    MAX_TAIL_LINES,
    WARNING_TYPES,
    Attempt,
    Condition,
    Diagnosis,
    Logs,
    Phase,
    Status,
)
from nrl_api.storage.run_directory import log_path
from nrl_operator.policy import cluster_reuse, reopening, usage
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.stages import stage_of
from nrl_operator.policy.updates import updated

_MAX_TAIL_LINE_CHARACTERS = 400
_EMPTY_SUMMARY = AttemptSummary()

# The phases in which each condition is true.
_CONDITION_PHASES = {
    "Complete": {Phase.SUCCEEDED},
    "Failed": {Phase.FAILED},
    "Suspended": {Phase.SUSPENDED},
    # These are kstatus's. As with a Job, a run that trains is healthy, and so is one that was told to stop.
    "Ready": {Phase.RUNNING, Phase.SUCCEEDED, Phase.SUSPENDED},
    "Reconciling": {Phase.PENDING, Phase.QUEUED, Phase.STARTING, Phase.RECOVERING, Phase.SUSPENDING},
    "Stalled": {Phase.FAILED},
}


def build_status(
    observed: Observed, phase: Phase, message: str, attempt: Attempt | None = None, cause: Cause | None = None
) -> Status:
    """Returns the status to write.

    `attempt` is added, or replaces the one with its number. `cause` says why the run has failed, if it has.
    """
    old = observed.status
    summary = observed.summary or _EMPTY_SUMMARY
    preflight_summary = _preflight_summary(observed)
    attempts = _with_attempt(old.attempts, attempt)
    last = attempts[-1] if attempts else None
    is_open = last is not None and stage_of(last).is_open

    if phase in (Phase.PENDING, Phase.STARTING) and last and last.restart and is_open:
        phase = Phase.RECOVERING
    if phase.ended and observed.applied_by and observed.settings.ttl_seconds_after_finished is not None:
        message += f". It stays despite its TTL, since {observed.applied_by} would create it again"
    message = one_line(message)

    progress = summary.progress or old.progress
    if progress and phase is not Phase.RUNNING:
        progress = updated(progress, seconds_left=None)

    if preflight_summary:  # Each preflight replaces the estimates.
        memory_estimate = preflight_summary.memory_estimate
        disk_estimate = preflight_summary.disk_estimate
    else:  # The driver's estimates serve a run that took over its pods, and so had no preflight.
        memory_estimate = old.memory_estimate or summary.memory_estimate
        disk_estimate = old.disk_estimate or summary.disk_estimate

    adjustments = old.memory_adjustments if summary.memory_adjustments is None else summary.memory_adjustments
    run_directory = old.run_directory or observed.run_directory
    logs = _logs(observed, attempt, run_directory)
    status = Status(
        phase=phase,
        message=message,
        problems=old.problems if last and not is_open else [],
        diagnosis=_diagnosis(attempts),
        paused=summary.paused[:MAX_PAUSES] if is_open else [],
        observed_generation=observed.generation,
        conditions=_phase_conditions(observed, phase, message, cause) + _warning_conditions(observed, summary),
        progress=progress,
        evaluations=first_and_latest(old.evaluations if summary.evaluations is None else summary.evaluations),
        best_evaluation=old.best_evaluation if summary.evaluations is None else summary.best_evaluation,
        run_directory=run_directory if logs else None,
        checkpoints=old.checkpoints if summary.checkpoints is None else summary.checkpoints[:MAX_CHECKPOINTS],
        save_answer=summary.save_answer or old.save_answer,
        logs=logs,
        profile=observed.profile,
        memory_estimate=memory_estimate,
        disk_estimate=disk_estimate,
        memory_adjustments=adjustments[-MAX_ADJUSTMENTS:],
        cluster_id=observed.cluster_id,
        queue=observed.queue,
        reader=observed.site.reader,
        attempts=attempts[-MAX_ATTEMPTS:],
        retries=old.retries,
        avoided_nodes=[] if phase is Phase.SUSPENDED else old.avoided_nodes,
        rollout_pods=_ready_rollout_pods(observed, phase),
        rollout_scaling=old.rollout_scaling,
        commit=summary.commit or (preflight_summary or _EMPTY_SUMMARY).commit or old.commit,
        pod_uid=observed.owner.inherited_uid,
        source_directory=old.source_directory,
        sweep=old.sweep,
        ended_spec=reopening.ended_spec(observed.spec, phase) if phase.ended and observed.spec else None,
    )
    # Each of these two depends on the fields before it.
    status = updated(status, kept_cluster=cluster_reuse.kept_cluster(observed, status))
    return updated(status, usage=usage.account(observed, status))


def error_or_last_message(observed: Observed, default: str = "") -> str:
    """Returns the message for an action that is being tried again.

    Without a new error the last message stays, or each try would wipe out the reason why the last one failed.
    """
    if observed.action_error:
        return observed.action_error.message
    return observed.status.message or default


def _with_attempt(attempts: list[Attempt], new: Attempt | None) -> list[Attempt]:
    by_number = {attempt.number: attempt for attempt in attempts}
    if new:
        by_number[new.number] = new
    return list(by_number.values())


def _preflight_summary(observed: Observed) -> AttemptSummary | None:
    pod = observed.preflight_pod
    return pod.exit.preflight_summary if pod and pod.exit else None


def _logs(observed: Observed, attempt: Attempt | None, run_directory: str) -> Logs | None:
    """Returns the path and the tail of the attempt's log, or the last ones if it has written none."""
    old = observed.status.logs
    if not attempt or not (attempt.head or _preflight_wrote_a_log(observed)):
        return old
    path = log_path(run_directory, attempt.number)
    if observed.summary:
        tail = observed.summary.tail
    elif old and old.path == path:
        tail = old.tail
    else:
        tail = []
    return Logs(path=path, tail=[line[:_MAX_TAIL_LINE_CHARACTERS] for line in tail[-MAX_TAIL_LINES:]])


def _preflight_wrote_a_log(observed: Observed) -> bool:
    summary = _preflight_summary(observed)
    return bool(summary and summary.ended and summary.ended.outcome == "Failed" and not observed.checks_image)


def _ready_rollout_pods(observed: Observed, phase: Phase) -> int | None:
    if phase.ended or not observed.settings.cluster.rollout:
        return None
    return sum(pod.role == "rollout" and pod.ready for pod in observed.pods)


def _diagnosis(attempts: list[Attempt]) -> Diagnosis | None:
    """Returns the diagnosis of the last attempt that ended, until a later one trains."""
    last = next((attempt for attempt in reversed(attempts) if attempt.outcome or attempt.training_at), None)
    fault = known_faults.by_name(last.signature) if last else None
    return fault.diagnosis if fault else None


def _phase_conditions(observed: Observed, phase: Phase, message: str, cause: Cause | None) -> list[Condition]:
    reason = cause if cause and phase is Phase.FAILED else phase
    truth = {kind: phase in phases for kind, phases in _CONDITION_PHASES.items()}
    if phase is Phase.SUSPENDED and not observed.settings.suspend:
        truth |= {"Ready": False, "Stalled": True}  # It could not resume.
    return [_condition(observed, kind, is_true, reason.value, message) for kind, is_true in truth.items()]


def _warning_conditions(observed: Observed, summary: AttemptSummary) -> list[Condition]:
    """Returns the conditions that the trainer raises. Each stays until the trainer clears it with an empty message."""
    messages = {condition.type: condition.message for condition in observed.status.conditions}
    messages |= summary.concerns
    return [
        _condition(observed, kind, bool(messages.get(kind)), kind, messages.get(kind, "")) for kind in WARNING_TYPES
    ]


def _condition(observed: Observed, kind: str, is_true: bool, reason: str, message: str) -> Condition:
    unchanged = (old for old in observed.status.conditions if old.type == kind and (old.status == "True") == is_true)
    return Condition(
        type=kind,
        status="True" if is_true else "False",
        reason=reason if is_true else f"Not{kind}",
        message=one_line(message) if is_true else "",
        last_transition_time=next((old.last_transition_time for old in unchanged), observed.now),
    )
