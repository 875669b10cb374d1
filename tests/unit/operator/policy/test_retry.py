"""Budgets and back-off."""

from dataclasses import replace

import pytest

from nrl_api.causes import Cause
from nrl_api.spec.recovery import Retries
from nrl_api.status import MAX_ATTEMPTS, Attempt, Checkpoint, MemoryAdjustment, RetriesUsed, Status
from nrl_operator.policy.retry import GiveUp, Restart, after_failure
from tests.support.common import spec
from tests.support.operator.situations import (
    DELETE,
    GONE,
    NOW,
    RESUMED,
    RUNNING,
    TRAINING,
    after,
    at,
    ended,
    expect,
    run_up,
    training,
)

INFRASTRUCTURE = ["NodeLost", "PodLost", "Crashed", "GpuFault", "Stalled", "Storage", "StartTimeout"]
APPLICATION = ["OutOfHostMemory", "OutOfGpuMemory", "NonFiniteLoss", "Exception"]
FREE = ["Preempted", "Yielded", "KeyReplaced", "HardwareUnavailable"]
FAILED = {}
PREEMPTED = {"outcome": "Stopped"}
BY_HAND = {"restart": False}


def history(*attempts, **fields):
    usual = {"spec_hash": "a", "started_at": NOW, "cluster": 1, "outcome": "Failed", "step": 3}
    records = [
        Attempt(number=number, **(usual | {"restart": number > 1} | changes))
        for number, changes in enumerate(attempts, 1)
    ]
    return Status(attempts=records, **fields)


@pytest.mark.parametrize("cause", Cause)
def test_each_cause_draws_on_its_own_budget(cause):
    status = history(FAILED, retries=RetriesUsed(infrastructure=4, application=1))
    for infrastructure, application in [(5, 1), (4, 2), (0, 0)]:
        if cause in INFRASTRUCTURE:
            more = Restart(0, RetriesUsed(infrastructure=5, application=1))
            expected = more if infrastructure == 5 else GiveUp(f"4 of {infrastructure} infrastructure retries used")
        elif cause in APPLICATION:
            more = Restart(0, RetriesUsed(infrastructure=4, application=2))
            expected = more if application == 2 else GiveUp(f"1 of {application} application retries used")
        else:
            expected = Restart(0, status.retries) if cause in FREE else GiveUp()
        assert after_failure(cause, status, Retries(infrastructure=infrastructure, application=application)) == expected


@pytest.mark.parametrize(
    ("attempts", "first", "seconds"),
    [
        ([FAILED], 10, 0),
        ([FAILED] * 2, 10, 10),
        ([FAILED] * 4, 10, 40),
        ([FAILED] * 9, 10, 300),
        ([FAILED] * 4, 900, 900),
        ([FAILED] * 4, 0, 0),
        ([PREEMPTED, FAILED], 10, 0),
        ([FAILED, PREEMPTED, FAILED], 10, 10),
        ([FAILED, FAILED, BY_HAND], 10, 0),
    ],
)
def test_back_off(attempts, first, seconds):
    assert after_failure(Cause.CRASHED, history(*attempts), Retries(backoffSeconds=first)).backoff_seconds == seconds


@pytest.mark.parametrize(("newest", "seconds"), [(2, 20), (4, 0)])
def test_a_new_checkpoint_resets_the_back_off(newest, seconds):
    status = history(FAILED, *[{"resumed_from": 2}] * 2, checkpoints=[Checkpoint(step=newest, path="p")])
    assert after_failure(Cause.CRASHED, status, Retries()).backoff_seconds == seconds


@pytest.mark.parametrize(
    ("attempts", "progress", "expected"),
    [
        ([{"step": None}], None, GiveUp),
        ([FAILED, {"step": None}], TRAINING.progress, Restart),
        ([FAILED, {"step": None, "spec_hash": "edited"}], TRAINING.progress, GiveUp),
        ([{"spec_hash": "old"}, FAILED, {"step": None}], TRAINING.progress, Restart),
        ([{"step": None}] * MAX_ATTEMPTS, TRAINING.progress, Restart),
    ],
)
def test_a_slow_start_is_tried_again_only_if_this_spec_has_trained(attempts, progress, expected):
    assert isinstance(after_failure(Cause.START_TIMEOUT, history(*attempts, progress=progress), Retries()), expected)


def test_a_failure_that_repeats_waits_and_then_ends_the_run():
    observed = after(replace(RUNNING, **ended("Failed")))
    observed = after(replace(run_up(after(observed)), **ended("Failed")))
    expect(observed, {"now": at(9)}, "Recovering", None, "Restarting at 00:00:10 UTC")
    third = run_up(after(replace(observed, now=at(10))))
    expect(third, ended("Failed"), "Failed", DELETE, "words (2 of 2 application retries used)")
    expect(third, ended("Failed") | {"spec": spec(retries={"application": 3})}, "Recovering", None, "Attempt 3 ended")


def test_a_resumed_run_that_never_gets_a_step_further_can_still_be_mended():
    stuck = ended("Failed", summary=training(progress=TRAINING.progress.model_copy(update={"step": 2})))
    first = after(replace(RESUMED, spec=spec(retries={"application": 1}), **stuck))
    second = after(replace(run_up(after(first), stuck["summary"]), **stuck), **GONE)
    expect(second, {}, "Suspended", None, "Could not resume: words")


def test_a_failure_that_the_trainer_has_adjusted_to_costs_no_retry_and_the_change_stays_in_the_status():
    adjustments = [MemoryAdjustment(field="training.offload", value="true", attempt=1)]
    report = ended("Failed", cause="OutOfGpuMemory", is_adjusted=True)
    report["summary"] = report["summary"].model_copy(update={"memory_adjustments": adjustments})
    failed = after(replace(RUNNING, spec=spec(retries={"application": 0}), **report))
    assert failed.status.phase == "Recovering"
    assert failed.status.retries == RetriesUsed()
    assert after(replace(failed, summary=None)).status.memory_adjustments == adjustments
