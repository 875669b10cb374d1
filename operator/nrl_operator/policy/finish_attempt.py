"""Closes an attempt, and settles what follows: the run ends, is suspended, or is retried as `retry.py` decides."""

from datetime import timedelta

from nrl_api.causes import Cause
from nrl_api.errors import one_line
from nrl_api.status import MAX_AVOIDED_NODES, MAX_LAST_LINES, MAX_PROBLEMS, Attempt, Phase, Status
from nrl_operator.policy import cluster_reuse
from nrl_operator.policy.attempt_result import AttemptResult
from nrl_operator.policy.decision import IMMEDIATELY, POLL, Decision
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.retry import GiveUp, Restart, after_failure
from nrl_operator.policy.spec_changes import was_edited
from nrl_operator.policy.status import build_status
from nrl_operator.policy.updates import updated

_MAX_LINE_CHARACTERS = 200


def finish_attempt(
    observed: Observed, attempt: Attempt, result: AttemptResult, *, stopped_by_user: bool = False
) -> Decision:
    """Records the attempt's result, and schedules a retry or frees the pods."""
    attempt = _with_result(observed, attempt, result)
    observed = observed.with_status(problems=[one_line(problem) for problem in result.problems[:MAX_PROBLEMS]])
    observed = cluster_reuse.mark_reusable(observed, attempt)

    message = result.message
    if result.cause is Cause.DEADLINE:
        phase = Phase.FAILED
    elif result.cause is None or stopped_by_user:
        # An edit that came as the attempt finished may ask for more steps.
        is_done = result.outcome == "Succeeded" and not was_edited(observed, attempt)
        phase = Phase.SUCCEEDED if is_done else Phase.SUSPENDING
    else:
        history = build_status(observed, Phase.RECOVERING, message, attempt)
        match after_failure(result.cause, history, observed.settings.retries, is_adjusted=result.is_adjusted):
            case Restart() as restart:
                return _schedule_retry(observed, attempt, restart)
            case GiveUp(reason):
                message = f"{message} ({reason})" if reason else message
                # A mistake in an edit must not end the run, and so start its TTL.
                phase = Phase.SUSPENDING if _took_no_step_since_resuming(history) else Phase.FAILED
    return Decision(build_status(observed, phase, message, attempt, result.cause), observed.teardown(), POLL)


def reject_run(observed: Observed, message: str) -> Decision:
    """Gives up on a run whose spec cannot work, whether or not it has an open attempt."""
    if attempt := observed.open_attempt:
        return finish_attempt(observed, attempt, AttemptResult("Failed", Cause.BAD_INPUT, message))
    return Decision(build_status(observed, Phase.FAILED, message, cause=Cause.BAD_INPUT), observed.teardown(), POLL)


def _with_result(observed: Observed, attempt: Attempt, result: AttemptResult) -> Attempt:
    last_lines = [line[:_MAX_LINE_CHARACTERS] for line in result.last_lines[-MAX_LAST_LINES:]]
    return updated(
        attempt,
        ended_at=observed.now,
        ended_generation=observed.generation,
        outcome=result.outcome,
        cause=result.cause,
        message=one_line(result.message),
        node=result.node,
        last_lines=last_lines or None,
        signature=result.signature,
        spot_nodes=None,
        unplaced_at=None,
    )


def _schedule_retry(observed: Observed, attempt: Attempt, restart: Restart) -> Decision:
    """Moves the attempt to AWAITING_RETRY. `start_attempt.restart` takes it from there."""
    avoided_nodes = observed.status.avoided_nodes
    if attempt.cause is Cause.GPU_FAULT and attempt.node and attempt.node not in avoided_nodes:
        avoided_nodes = [*avoided_nodes, attempt.node][-MAX_AVOIDED_NODES:]
    observed = observed.with_status(retries=restart.retries_used, avoided_nodes=avoided_nodes)
    attempt = updated(attempt, retry_at=observed.now + timedelta(seconds=restart.backoff_seconds))
    message = f"Restarting. Attempt {attempt.number} ended: {attempt.message}"
    return Decision(build_status(observed, Phase.RECOVERING, message, attempt), None, IMMEDIATELY)


def _took_no_step_since_resuming(status: Status) -> bool:
    """Whether the user resumed the run from a checkpoint, and no attempt since has trained past it."""
    for attempt in reversed(status.attempts):
        if attempt.resumed_from is None or (attempt.step or 0) > attempt.resumed_from:
            return False
        if not attempt.restart:
            return True
    return False
