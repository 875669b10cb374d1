"""The one place where a status is put together."""

from pathlib import Path

from nrl_api.errors import one_line
from nrl_api.run_directory import RunDirectory
from nrl_api.status import (
    LARGE_LOGPROB_GAP,
    MAX_ATTEMPTS,
    MAX_CHECKPOINTS,
    MAX_TAIL_LINES,
    Attempt,
    Condition,
    Logs,
    Phase,
    Status,
    large_gap_warning,
)
from nrl_operator.observed import Observed

_CONDITIONS = {"Complete": Phase.SUCCEEDED, "Failed": Phase.FAILED, "Suspended": Phase.SUSPENDED}


def finalize(observed: Observed, phase: Phase, message: str, attempt: Attempt | None = None) -> Status:
    """`attempt` takes the place of the one with its number."""
    old, summary, message = observed.status, observed.summary, one_line(message)
    attempts = {each.number: each for each in [*old.attempts, *filter(None, [attempt])]}
    progress, checkpoints, logs = old.progress, old.checkpoints, old.logs
    verdict = observed.preflight.exit if observed.preflight else None
    if attempt and (attempt.head or (verdict and verdict.reported)):
        path = str(RunDirectory(Path(observed.owner.run_directory)).log(attempt.number))
        tail = summary.tail if summary else logs.tail if logs and logs.path == path else []
        logs = Logs(path=path, tail=[line[:400] for line in tail[-MAX_TAIL_LINES:]], reader=observed.reader)
    if summary:
        progress = summary.progress or progress
        checkpoints = checkpoints if summary.checkpoints is None else summary.checkpoints[:MAX_CHECKPOINTS]
    if progress and phase is not Phase.RUNNING:
        progress = progress.model_copy(update={"seconds_left": None})
    gap = progress.metrics.get("logprobGap", 0) if progress else 0
    return Status(
        phase=phase,
        message=message,
        observed_generation=observed.generation,
        conditions=[
            *(_condition(observed, kind, phase is at, phase.value, message) for kind, at in _CONDITIONS.items()),
            _condition(observed, "LogprobGapHigh", gap > LARGE_LOGPROB_GAP, "EngineDiffers", large_gap_warning(gap)),
        ],
        progress=progress,
        run_directory=observed.owner.run_directory if logs else None,
        checkpoints=checkpoints,
        logs=logs,
        attempts=list(attempts.values())[-MAX_ATTEMPTS:],
    )


def _condition(observed: Observed, kind: str, holds: bool, reason: str, message: str) -> Condition:
    for old in observed.status.conditions:
        if old.type == kind and (old.status == "True") == holds:
            return old
    return Condition(
        type=kind,
        status="True" if holds else "False",
        reason=reason if holds else f"Not{kind}",
        message=message if holds else "",
        last_transition_time=observed.now,
    )
