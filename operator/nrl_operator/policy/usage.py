"""What a run has cost. The numbers are integrated from one write of the status to the next."""

from nrl_api.status import Phase, Status, Usage
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.stages import stage_of
from nrl_operator.policy.updates import updated

_REFRESH_SECONDS = 300


def account(observed: Observed, status: Status) -> Usage | None:
    """Returns the usage for the status that is about to be written. The passing of time alone seldom changes it."""
    old = observed.status.usage
    gpus = _held_gpus(observed, status)
    if not old:
        return Usage(gpus=gpus, counted_at=observed.now) if status.attempts else None

    seconds = _uncounted_seconds(observed)
    is_fresh = gpus is None or seconds < _REFRESH_SECONDS
    if is_fresh and gpus == old.gpus and updated(status, usage=old) == observed.status:
        return old

    held_seconds = old.held_seconds + (0 if old.gpus is None else seconds)
    useful_seconds = _useful_seconds(status)
    goodput = None
    if held_seconds and (useful_seconds or not observed.settings.entrypoint):  # A program need not report its times.
        goodput = round(min(1, useful_seconds / held_seconds), 3)
    return Usage(
        gpu_hours=round(old.gpu_hours + (old.gpus or 0) * seconds / 3600, 6),
        held_seconds=held_seconds,
        goodput=goodput,
        active_seconds=_active_seconds(observed),
        gpus=gpus,
        counted_at=max(observed.now, old.counted_at),
    )


def past_deadline(observed: Observed) -> str | None:
    """Returns the message to fail the run with, if it has used up `deadlines.runSeconds`."""
    limit = observed.settings.deadlines.run_seconds
    if limit and _active_seconds(observed) >= limit:
        return f"The run has used up spec.deadlines.runSeconds ({limit} s)"
    return None


def _held_gpus(observed: Observed, status: Status) -> int | None:
    """Returns the GPUs of the workers that are on nodes, or None if no worker counts."""
    workers = [pod for pod in observed.ray_pods if pod.role != "head" and pod.scheduled and not pod.ended]
    is_over = status.phase and status.phase.ended and not status.kept_cluster
    return sum(pod.gpus for pod in workers) if workers and not is_over else None


def _useful_seconds(status: Status) -> int:
    """Returns the time that went into steps that stay. Once an attempt is over, only those in a checkpoint do."""
    is_training = any(attempt.step is not None and stage_of(attempt).is_open for attempt in status.attempts)
    if status.progress and (is_training or status.phase is Phase.SUCCEEDED):
        return status.progress.trained_seconds
    return status.checkpoints[0].trained_seconds if status.checkpoints else 0


def _active_seconds(observed: Observed) -> int:
    """Returns the time so far in which the run was not suspended or queued, and had not ended."""
    old = observed.status.usage
    if not old:
        return 0
    if observed.status.phase in (Phase.SUSPENDED, Phase.QUEUED, Phase.SUCCEEDED, Phase.FAILED):
        return old.active_seconds
    return old.active_seconds + _uncounted_seconds(observed)


def _uncounted_seconds(observed: Observed) -> int:
    old = observed.status.usage
    return max(0, int((observed.now - old.counted_at).total_seconds())) if old else 0
