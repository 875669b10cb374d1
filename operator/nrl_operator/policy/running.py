"""An attempt that has a head pod: submits its job, follows it, and asks it to save or to stop."""

from typing import NamedTuple

from nrl_api.causes import Cause
from nrl_api.protocol.events import AttemptSummary
from nrl_api.status import Attempt, Phase
from nrl_operator.policy import sandboxes, scaling, services, stuck_pods
from nrl_operator.policy.actions import Action, RequestSave, RequestStop, SubmitJob
from nrl_operator.policy.attempt_result import AttemptResult
from nrl_operator.policy.decision import POLL, QUIET_POLL, Decision, Requeue
from nrl_operator.policy.failure_detection import detect_result, forced_stop_reason
from nrl_operator.policy.finish_attempt import finish_attempt
from nrl_operator.policy.observed import JobPhase, Observed
from nrl_operator.policy.spec_changes import user_wants_stop
from nrl_operator.policy.stages import AttemptStage, stage_of
from nrl_operator.policy.status import build_status, error_or_last_message
from nrl_operator.policy.updates import updated

_HAND_OVER_POLL = Requeue(POLL.seconds / 4)  # A user is waiting for `launch --replace`.


class _NextStep(NamedTuple):
    phase: Phase
    message: str
    action: Action | None = None


def decide_running(observed: Observed, attempt: Attempt) -> Decision:
    """Records what the head pod reports, and ends the attempt or keeps it going."""
    attempt = _record_progress(observed, attempt)
    attempt = _record_stop_request(observed, attempt)

    if result := detect_result(observed, attempt):
        return finish_attempt(observed, attempt, result, stopped_by_user=user_wants_stop(observed, attempt))
    error = observed.action_error
    if error and error.permanent and not attempt.submitted:
        return finish_attempt(observed, attempt, AttemptResult("Failed", Cause.BAD_SETUP, error.message))

    if stage_of(attempt) is AttemptStage.STOPPING:
        step = _keep_stopping(observed, attempt)
    else:
        step = _follow_job(observed, attempt)
    status = build_status(observed, step.phase, step.message, attempt)
    return Decision(status, step.action, _requeue(observed, step))


def _record_progress(observed: Observed, attempt: Attempt) -> Attempt:
    """Moves the attempt on to LOADING when Ray confirms the job, and to TRAINING when the job says so."""
    if observed.job.phase in (JobPhase.ACTIVE, JobPhase.ENDED):
        attempt = updated(attempt, submitted=True)
    summary = observed.summary
    if summary and _has_begun(summary):
        step = summary.progress.step if summary.progress else None
        attempt = updated(attempt, step=step, training_at=attempt.training_at or observed.now)
        rewind = observed.settings.resume.rewind if observed.settings.resume else None
        if rewind and step is not None and step < (attempt.resumed_from or 0):
            attempt = updated(attempt, resumed_from=min(step, rewind.step))
    return attempt


def _record_stop_request(observed: Observed, attempt: Attempt) -> Attempt:
    """Moves the attempt on to STOPPING if it must stop, or if the user wants it to."""
    if stage_of(attempt) is AttemptStage.STOPPING:
        return attempt
    if not attempt.cause and (reason := forced_stop_reason(observed)):
        return updated(
            attempt, cause=reason.cause, message=reason.message, node=reason.node, stop_requested_at=observed.now
        )
    if user_wants_stop(observed, attempt):
        return updated(attempt, stop_requested_at=observed.now)
    return attempt


def _keep_stopping(observed: Observed, attempt: Attempt) -> _NextStep:
    if attempt.cause is Cause.DEADLINE:
        phase = observed.status.phase or Phase.STARTING
    elif attempt.cause and not user_wants_stop(observed, attempt):
        phase = Phase.RECOVERING
    else:
        phase = Phase.SUSPENDING

    if observed.settings.entrypoint:
        message = "Waiting for the program to end"
    else:
        message = "Saving a checkpoint of the last finished step"
    if attempt.message:
        message = f"{attempt.message}. {message}"
    return _NextStep(phase, message, RequestStop(observed.job_address(attempt)))


def _follow_job(observed: Observed, attempt: Attempt) -> _NextStep:
    job = observed.job
    summary = observed.summary
    phase = observed.status.phase or Phase.STARTING

    if job.phase is JobPhase.MISSING or (observed.action_error and not attempt.submitted):
        return _NextStep(phase, error_or_last_message(observed), _submit_action(observed, attempt))
    if job.phase is JobPhase.ENDED:
        return _NextStep(phase, "The trainer has ended; waiting for its pods to show why")
    if observed.head_pod and (problem := stuck_pods.reporter_problem(observed.head_pod)):
        return _NextStep(phase, f"{problem}, so the status stands still. Training goes on")
    if summary and summary.message:
        phase = Phase.RUNNING if _has_begun(summary) else Phase.STARTING
        message = _progress_message(observed, summary, summary.message)
        return _NextStep(phase, message, _save_action(observed, attempt, summary))
    if job.phase is JobPhase.UNKNOWN:
        return _NextStep(phase, f"Waiting for the head pod to answer the operator: {job.message}")
    return _NextStep(phase, observed.status.message or "")


def _has_begun(summary: AttemptSummary) -> bool:
    """Whether the trainer has loaded everything, or the user's program is running."""
    return bool(summary.progress or summary.running)


def _progress_message(observed: Observed, summary: AttemptSummary, message: str) -> str:
    """Returns the job's own message, unless there is something that the user should know first."""
    if summary.paused:
        pause = summary.paused[0]
        return f"{pause.who} is paused at {pause.where}; attach with kubectl nrl debug {observed.owner.name}"
    if services.missing_pods(observed):
        message = error_or_last_message(observed, default=message)
    if shortage := sandboxes.shortage(observed):
        message = f"{message}. {shortage}"
    if reason := scaling.why_not_scaled(observed):
        message = f"{message}. Not scaled: {reason}"
    return message


def _submit_action(observed: Observed, attempt: Attempt) -> SubmitJob | None:
    if observed.spec is None:
        return None  # The attempt waits for a valid spec, until its start deadline.
    spec = observed.spec.with_alternative(attempt.alternative)
    return SubmitJob(observed.job_address(attempt), spec, attempt.number, observed.cluster_id)


def _save_action(observed: Observed, attempt: Attempt, summary: AttemptSummary) -> RequestSave | None:
    """Returns the request for a checkpoint, until the job has answered it. A user's program cannot be asked."""
    request = observed.save_request
    if not request or not summary.progress or observed.settings.entrypoint:
        return None
    response = summary.save_answer or observed.status.save_answer
    if response and response.request == request:
        return None
    return RequestSave(observed.job_address(attempt), request)


def _requeue(observed: Observed, step: _NextStep) -> Requeue:
    if observed.handing_over:
        return _HAND_OVER_POLL
    is_quiet = step.phase is Phase.RUNNING and observed.job.phase is JobPhase.ACTIVE and step.action is None
    return QUIET_POLL if is_quiet else POLL
