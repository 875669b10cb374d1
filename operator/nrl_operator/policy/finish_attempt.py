"""Closes an attempt, and settles what comes after it."""

from dataclasses import replace
from datetime import timedelta

from nrl_api.causes import Cause
from nrl_api.errors import one_line
from nrl_api.status import (
    MAX_AVOIDED_NODES,
    MAX_LAST_LINES,
    MAX_PROBLEMS,
    Attempt,
    Phase,
    RetriesUsed,
    Status,
)
from nrl_operator.policy import cluster_reuse
from nrl_operator.policy.finalize import finalize
from nrl_operator.policy.observed import POLL_SECONDS, AttemptResult, Decision, Observed
from nrl_operator.policy.retry import GiveUp, Restart, after_failure


def conclude(observed: Observed, attempt: Attempt, ending: AttemptResult, *, stopped: bool = False) -> Decision:
    """`stopped` says that the user has asked for a stop, so that nothing is to restart."""
    attempt = attempt.model_copy(
        update={
            "ended_at": observed.now,
            "ended_generation": observed.generation,
            "outcome": ending.outcome,
            "cause": ending.cause,
            "message": one_line(ending.message),
            "node": ending.node,
            "last_lines": [line[:200] for line in ending.last_lines[-MAX_LAST_LINES:]] or None,
            "signature": ending.signature,
        }
    )
    problems = [one_line(problem) for problem in ending.problems[:MAX_PROBLEMS]]
    observed = cluster_reuse.offer(
        replace(observed, status=observed.status.model_copy(update={"problems": problems})), attempt
    )
    phase = Phase.SUCCEEDED if ending.outcome == "Succeeded" else Phase.SUSPENDING
    message = ending.message
    if ending.cause is Cause.DEADLINE:
        phase = Phase.FAILED
    elif ending.cause and not stopped:
        so_far = finalize(observed, Phase.RECOVERING, message, attempt)
        match after_failure(ending.cause, so_far, observed.retries):
            case Restart(seconds, used):
                return _restart(observed, attempt, seconds, used)
            case GiveUp(reason):
                message = f"{message} ({reason})" if reason else message
                # A slip in an edit must not strand the checkpoints in a run that cannot change.
                phase = Phase.SUSPENDING if _took_no_step_since_resuming(so_far) else Phase.FAILED
    return Decision(finalize(observed, phase, message, attempt, ending.cause), observed.tear_down, POLL_SECONDS)


def _restart(observed: Observed, attempt: Attempt, seconds: float, used: RetriesUsed) -> Decision:
    avoided = observed.status.avoided_nodes
    if attempt.cause is Cause.GPU_FAULT and attempt.node and attempt.node not in avoided:
        avoided = [*avoided, attempt.node][-MAX_AVOIDED_NODES:]
    observed = replace(observed, status=observed.status.model_copy(update={"retries": used, "avoided_nodes": avoided}))
    attempt = attempt.model_copy(update={"retry_at": observed.now + timedelta(seconds=seconds)})
    message = f"Restarting. Attempt {attempt.number} ended: {attempt.message}"
    return Decision(finalize(observed, Phase.RECOVERING, message, attempt), None, 0)


def _took_no_step_since_resuming(status: Status) -> bool:
    for attempt in reversed(status.attempts):
        if attempt.resumed_from is None or (attempt.step or 0) > attempt.resumed_from:
            return False
        if not attempt.restart:
            return True
    return False
