"""What a run has cost. The figures are integrated from one write of the status to the next."""

from nrl_api.spec.root import Spec
from nrl_api.status import Phase, Status, Usage
from nrl_operator.policy.observed import Observed

_REFRESH_SECONDS = 300


def account(observed: Observed, status: Status) -> Usage | None:
    """For `status`, which is about to be written. The passing of time alone seldom causes a write."""
    old = observed.status.usage
    workers = [pod for pod in observed.ray_pods if pod.role != "head" and pod.scheduled and not pod.ended]
    over = bool(status.phase and status.phase.ended and not status.kept_cluster)
    gpus = sum(pod.gpus for pod in workers) if workers and not over else None
    if not old:
        return Usage(gpus=gpus, counted_at=observed.now) if status.attempts else None
    seconds = _uncounted_seconds(observed)
    unchanged = status.model_copy(update={"usage": old}) == observed.status and gpus == old.gpus
    if unchanged and (gpus is None or seconds < _REFRESH_SECONDS):
        return old
    held = old.held_seconds + (0 if old.gpus is None else seconds)
    kept = _kept_seconds(status)
    ours = not (isinstance(observed.spec, Spec) and observed.spec.entrypoint)
    return Usage(
        gpu_hours=round(old.gpu_hours + (old.gpus or 0) * seconds / 3600, 6),
        held_seconds=held,
        goodput=round(min(1, kept / held), 3) if held and (kept or ours) else None,
        active_seconds=_active_seconds(observed),
        gpus=gpus,
        counted_at=max(observed.now, old.counted_at),
    )


def past_deadline(observed: Observed) -> str | None:
    limit = observed.deadlines.run_seconds
    if limit and _active_seconds(observed) >= limit:
        return f"The run has used up spec.deadlines.runSeconds ({limit} s)"
    return None


def _kept_seconds(status: Status) -> int:
    """Once an attempt is over, only the steps in its newest checkpoint stay."""
    training = any(attempt.step is not None and not attempt.outcome for attempt in status.attempts)
    if status.progress and (training or status.phase is Phase.SUCCEEDED):
        return status.progress.trained_seconds
    return status.checkpoints[0].trained_seconds if status.checkpoints else 0


def _active_seconds(observed: Observed) -> int:
    old = observed.status.usage
    stopped = observed.status.phase in (Phase.SUSPENDED, Phase.QUEUED)
    return old.active_seconds + (0 if stopped else _uncounted_seconds(observed)) if old else 0


def _uncounted_seconds(observed: Observed) -> int:
    old = observed.status.usage
    return max(0, int((observed.now - old.counted_at).total_seconds())) if old else 0
