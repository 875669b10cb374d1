"""Moves a run on to the next of `cluster.trainer.alternatives` when its trainer pods get no nodes in time."""

from nrl_api.causes import Cause
from nrl_api.spec.root import Spec
from nrl_api.status import Attempt
from nrl_operator.policy import preflight
from nrl_operator.policy.attempt_result import AttemptResult
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.updates import updated


def with_wait_recorded(observed: Observed, spec: Spec, attempt: Attempt) -> Attempt:
    """Returns the attempt with the time since which its trainer pods lack nodes, be it for a queue or a quota."""
    if not spec.cluster.trainer.alternatives or preflight.is_pending(spec, attempt):
        return attempt
    placed_pods = sum(pod.role == "trainer" and pod.scheduled and not pod.gone for pod in observed.pods)
    is_placed = placed_pods >= spec.cluster.trainer.choice(attempt.alternative).replicas
    return updated(attempt, unplaced_at=None if is_placed else attempt.unplaced_at or observed.now)


def result_if_overdue(observed: Observed, spec: Spec, attempt: Attempt) -> AttemptResult | None:
    """Returns the end of an attempt that has waited long enough for its hardware."""
    trainer = spec.cluster.trainer
    if not attempt.unplaced_at or (observed.now - attempt.unplaced_at).total_seconds() < trainer.patience_seconds:
        return None
    tried = trainer.describe(attempt.alternative)
    following = trainer.describe(following_choice(spec, attempt))
    message = f"The trainer did not get {tried} within {trainer.patience_seconds} s, so the run asks for {following}"
    return AttemptResult("Stopped", Cause.HARDWARE_UNAVAILABLE, message)


def following_choice(spec: Spec, attempt: Attempt) -> int | None:
    """Returns the index of the next alternative. After the last comes None, which is the first choice again."""
    index = 0 if attempt.alternative is None else attempt.alternative + 1
    return index if index < len(spec.cluster.trainer.alternatives or ()) else None
