"""Whether a run restarts after a failure, and when."""

from dataclasses import dataclass
from itertools import pairwise, takewhile

from nrl_api.causes import Cause
from nrl_api.spec.recovery import Retries
from nrl_api.status import RetriesUsed, Status

_LONGEST_BACKOFF_SECONDS = 300


@dataclass(frozen=True)
class Restart:
    seconds: float
    used: RetriesUsed


@dataclass(frozen=True)
class GiveUp:
    reason: str | None = None


def after_failure(cause: Cause, status: Status, retries: Retries) -> Restart | GiveUp:
    """`status` has the attempt that ended as its last."""
    used = status.retries or RetriesUsed()
    budget = cause.budget
    if cause.free:
        return Restart(0, used)
    # Pods that have never come up will not do so the next time.
    if not budget or (cause is Cause.START_TIMEOUT and not _has_trained(status)):
        return GiveUp()
    spent = getattr(used, budget)
    allowed = getattr(retries, budget)
    if spent >= allowed:
        return GiveUp(f"{spent} of {allowed} {budget} retries used")
    repeats = _failures_before(status)
    first = retries.backoff_seconds
    seconds = min(first * 2 ** (repeats - 1), max(first, _LONGEST_BACKOFF_SECONDS)) if repeats else 0
    return Restart(seconds, used.model_copy(update={budget: spent + 1}))


def _has_trained(status: Status) -> bool:
    """With the spec as it is now. The attempt that did may have dropped off the list."""
    alike = [attempt for attempt in status.attempts if attempt.spec_hash == status.attempts[-1].spec_hash]
    return any(a.step is not None or a.training_at for a in alike) or bool(status.progress and alike == status.attempts)


def _failures_before(status: Status) -> int:
    """Those in a row since which there has been no new checkpoint."""
    newest = status.checkpoints[0].step if status.checkpoints else None
    pairs = takewhile(lambda pair: pair[0].restart and pair[0].resumed_from == newest, pairwise(status.attempts[::-1]))
    return sum(earlier.outcome == "Failed" for _, earlier in pairs)
