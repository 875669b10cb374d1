"""The stages that an attempt goes through, and checked updates of a status."""

from dataclasses import replace

import pytest
from pydantic import ValidationError

from nrl_operator.policy.stages import AttemptStage, stage_of
from nrl_operator.policy.updates import updated
from tests.support.operator.situations import (
    ACTIVE,
    CHECKING,
    CLUSTER,
    CREATING,
    NOW,
    RECOVERING,
    RUNNING,
    STOPPED,
    STOPPING,
    SUBMITTING,
    after,
)


@pytest.mark.parametrize(
    ("attempt", "stage"),
    [
        (CHECKING.last_attempt, AttemptStage.PROVISIONING),
        (CREATING.last_attempt, AttemptStage.PROVISIONING),
        (after(replace(CREATING, cluster=replace(CLUSTER, suspended=True))).last_attempt, AttemptStage.QUEUED),
        (updated(CREATING.last_attempt, rests_until=NOW), AttemptStage.GANG_BACKOFF),
        (SUBMITTING.last_attempt, AttemptStage.SUBMITTING),
        (after(replace(SUBMITTING, job=ACTIVE)).last_attempt, AttemptStage.LOADING),
        (RUNNING.last_attempt, AttemptStage.TRAINING),
        (STOPPING.last_attempt, AttemptStage.STOPPING),
        (RECOVERING.last_attempt, AttemptStage.AWAITING_RETRY),
        (STOPPED.last_attempt, AttemptStage.ENDED),
    ],
)
def test_the_stage_follows_from_the_stored_fields(attempt, stage):
    assert stage_of(attempt) is stage


def test_an_update_with_an_unknown_field_or_a_wrong_type_is_rejected():
    with pytest.raises(TypeError, match="Attempt has no field retryAt"):
        updated(RUNNING.last_attempt, retryAt=NOW)
    with pytest.raises(ValidationError, match="Input should be a valid datetime"):
        updated(RUNNING.last_attempt, retry_at="soon")
