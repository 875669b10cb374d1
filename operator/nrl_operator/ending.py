"""Whether an attempt that has been given its job is over, and how."""

from datetime import timedelta

from nrl_api.status import Attempt, Outcome
from nrl_operator.observed import JobPhase, Observed

STOP_GRACE = timedelta(minutes=30)
SILENCE_GRACE = timedelta(minutes=2)


def ending(observed: Observed, attempt: Attempt) -> tuple[Outcome, str] | None:
    job, summary, stopping = observed.job, observed.summary, attempt.stop_requested_at
    lost = _loss(observed, attempt)
    # The trainer's word counts once its process has ended, for only then is its log whole.
    if summary and summary.outcome and (job.phase is JobPhase.ENDED or lost):
        if summary.outcome != "Failed":
            return summary.outcome, summary.message or summary.outcome
        lost = summary.message or "The trainer failed"
    if not lost and job.phase is JobPhase.ENDED:
        if not summary and job.ended_at and observed.now - job.ended_at < SILENCE_GRACE:
            return None
        lost = f"The trainer ended without a result: {job.message}"
    if lost:
        return ("Stopped", f"Stopped without a new checkpoint. {lost}") if stopping else ("Failed", lost)
    if stopping and (job.phase is JobPhase.MISSING or (summary and not summary.progress)):
        return "Stopped", "Stopped before training began"
    grace = STOP_GRACE if attempt.submitted else SILENCE_GRACE
    if stopping and observed.now - stopping > grace:
        return "Stopped", f"Stopped without a new checkpoint, after waiting {grace.seconds // 60} minutes for one"
    return None


def _loss(observed: Observed, attempt: Attempt) -> str | None:
    """KubeRay replaces a lost head with an empty one, which knows nothing of the job."""
    head = observed.head
    cause = f": {head.problem}" if head and head.problem else ""
    if not observed.own_cluster or observed.own_cluster.deleting:
        return "The run's RayCluster was deleted"
    if not head or head.gone:
        return f"The head pod was lost{cause}"
    if attempt.head and head.restarts != attempt.head.restarts:
        return f"Ray's head restarted{cause}"
    if observed.job.phase is JobPhase.LOCKED_OUT:
        return "Ray refuses the run's token, so the operator's key Secret must have been replaced"
    if observed.job.phase is JobPhase.MISSING and attempt.submitted:
        return "Ray no longer knows the run's job"
    return None
