"""Decides whether a run is retried after a failure, and after how long.

An attempt's cause (`nrl_api.causes.Cause`) is one of three kinds:

- A free cause, such as a preemption, restarts the run at once and uses no retry. So does a failure for which the
  trainer has adjusted a setting, of which it has only a few to try.
- A cause with a budget uses one of `spec.retries.infrastructure` or `spec.retries.application`, with a backoff.
- Any other, such as bad input, would surely repeat, and ends the run.

`finish_attempt.py` is the only caller.
"""

from dataclasses import dataclass
from itertools import pairwise

from nrl_api.causes import Cause
from nrl_api.spec.recovery import Retries
from nrl_api.status import RetriesUsed, Status
from nrl_operator.policy.updates import updated

_MAX_BACKOFF_SECONDS = 300


@dataclass(frozen=True)
class Restart:
    """The run gets another attempt."""

    backoff_seconds: float
    retries_used: RetriesUsed  # With this one.


@dataclass(frozen=True)
class GiveUp:
    """The run gets no further attempt."""

    reason: str | None = None  # To add to the failure's message.


def after_failure(cause: Cause, status: Status, retries: Retries, *, is_adjusted: bool = False) -> Restart | GiveUp:
    """Returns whether to retry. The last attempt in `status` is the one that has just ended."""
    retries_used = status.retries or RetriesUsed()
    if cause.free or is_adjusted:
        return Restart(0, retries_used)
    budget = cause.budget
    if not budget:
        return GiveUp()
    if cause is Cause.START_TIMEOUT and not _has_trained(status):
        return GiveUp()  # Pods that have never come up will not do so the next time.

    spent = getattr(retries_used, budget)
    allowed = getattr(retries, budget)
    if spent >= allowed:
        return GiveUp(f"{spent} of {allowed} {budget} retries used")
    changes: dict[str, int] = {budget: spent + 1}
    return Restart(_backoff_seconds(status, retries), updated(retries_used, **changes))


def _backoff_seconds(status: Status, retries: Retries) -> float:
    """Returns 0 for a first failure, and then doubles for as long as the run makes no new checkpoint."""
    earlier_failures = _count_earlier_failures(status)
    if not earlier_failures:
        return 0
    longest = max(retries.backoff_seconds, _MAX_BACKOFF_SECONDS)
    seconds: float = retries.backoff_seconds * 2 ** (earlier_failures - 1)
    return min(seconds, longest)


def _count_earlier_failures(status: Status) -> int:
    """Counts the failures before the last attempt, back to the newest checkpoint or the user's last resume."""
    newest_step = status.checkpoints[0].step if status.checkpoints else None
    failures = 0
    for attempt, predecessor in pairwise(reversed(status.attempts)):
        if not attempt.restart or attempt.resumed_from != newest_step:
            break
        if predecessor.outcome == "Failed":
            failures += 1
    return failures


def _has_trained(status: Status) -> bool:
    """Whether the run has trained with the spec as it is now."""
    current_hash = status.attempts[-1].spec_hash
    same_spec = [attempt for attempt in status.attempts if attempt.spec_hash == current_hash]
    if any(attempt.step is not None or attempt.training_at for attempt in same_spec):
        return True
    # The attempt that trained may have dropped off the list.
    return status.progress is not None and same_spec == status.attempts
