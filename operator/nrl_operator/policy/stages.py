"""The stages of an attempt. They are derived from its fields in the status, and are not stored.

    GANG_BACKOFF <──┐
                    ├──> PROVISIONING ──> SUBMITTING ──> LOADING ──> TRAINING
    QUEUED <────────┘                         └─────────────┴───────────┴──> STOPPING

An attempt can end at any of these. It is then AWAITING_RETRY if another is to follow, and otherwise ENDED.
"""

from enum import Enum, auto

from nrl_api.status import Attempt


class AttemptStage(Enum):
    """How far an attempt has come."""

    PROVISIONING = auto()  # It runs its preflight, if it needs one, and then waits for its pods.
    QUEUED = auto()  # Kueue or a gang scheduler holds its pods back.
    GANG_BACKOFF = auto()  # Only some of its pods found nodes, so it has given them back for a while.
    SUBMITTING = auto()  # It has chosen a head pod, and Ray has not confirmed the job.
    LOADING = auto()  # Ray has the job, which has not begun to train.
    TRAINING = auto()
    STOPPING = auto()  # The job has been asked to save and stop.
    AWAITING_RETRY = auto()  # It has ended, and the next attempt may begin at its `retry_at`.
    ENDED = auto()

    @property
    def is_open(self) -> bool:
        """Whether the attempt has not ended."""
        return self not in (AttemptStage.AWAITING_RETRY, AttemptStage.ENDED)

    @property
    def has_job(self) -> bool:
        """Whether the attempt is open and has chosen the head pod for its job."""
        return self in (AttemptStage.SUBMITTING, AttemptStage.LOADING, AttemptStage.TRAINING, AttemptStage.STOPPING)


def stage_of(attempt: Attempt) -> AttemptStage:
    """Returns the attempt's stage. The fields of earlier stages stay set, so the latest is tested first."""
    if attempt.outcome:
        return AttemptStage.AWAITING_RETRY if attempt.retry_at else AttemptStage.ENDED
    if attempt.head:
        if attempt.stop_requested_at:
            return AttemptStage.STOPPING
        if attempt.training_at:
            return AttemptStage.TRAINING
        return AttemptStage.LOADING if attempt.submitted else AttemptStage.SUBMITTING
    if attempt.rests_until:
        return AttemptStage.GANG_BACKOFF
    return AttemptStage.QUEUED if attempt.queued_at else AttemptStage.PROVISIONING
