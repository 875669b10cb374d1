"""Usage, conditions and requests to save."""

from dataclasses import replace

import pytest

from nrl_api.protocol.events import AttemptSummary
from nrl_api.status import WARNING_TYPES, Checkpoint, Progress, SaveAnswer
from nrl_operator.policy.actions import RequestSave
from tests.support.operator.situations import (
    ACTIVE,
    CLUSTER,
    CREATING,
    ENGINE,
    GONE,
    HEAD,
    INVALID_SPEC,
    MISSING,
    NOW,
    READY,
    RUNNING,
    STOP,
    STOPPED,
    STOPPING,
    SUBMITTING,
    SUSPENDED,
    TRAINING,
    WORKER,
    action_type,
    after,
    at,
    condition,
    decide_with,
    ended,
    leaving,
    run_up,
    training,
)

HOLDING = run_up(CREATING, pods=(HEAD, replace(WORKER, gpus=8)))
HOUR = training(
    progress=Progress(step=6, total_steps=9, trained_seconds=2700),
    checkpoints=[Checkpoint(step=4, path="p", trained_seconds=1800)],
)


@pytest.mark.parametrize(
    ("changes", "goodput", "gpus"),
    [
        ({"summary": HOUR}, 0.75, 8),
        (ended("Succeeded", summary=HOUR), 0.75, None),
        (ended("Failed", summary=HOUR), 0.5, 8),
        (ended("Failed", summary=HOUR, cause="BadInput"), 0.5, None),
        (ended("Failed", summary=HOUR.model_copy(update={"checkpoints": []})), 0, 8),
    ],
)
def test_goodput_counts_only_the_steps_that_stay(changes, goodput, gpus):
    usage = decide_with(HOLDING, now=at(3600), **changes).status.usage
    assert usage.gpu_hours == 8
    assert usage.held_seconds == 3600
    assert usage.goodput == goodput
    assert usage.gpus == gpus


def test_gpus_count_for_as_long_as_they_are_held_across_attempts():
    worker = replace(WORKER, gpus=8)
    engine = replace(ENGINE, gpus=4)
    timeline = [
        (0, (HEAD, replace(worker, scheduled=False, ready=False))),
        (900, (HEAD, worker, engine)),
        (1800, (HEAD, leaving(worker), replace(engine, ended=True))),
        (2700, ()),
        (3600, (HEAD, worker)),
        (4500, (HEAD, worker)),
    ]
    observed = READY
    for seconds, pods in timeline:
        observed = after(after(replace(observed, now=at(seconds), pods=pods, cluster=CLUSTER if pods else None)))
    usage = observed.status.usage
    assert len(observed.status.attempts) > 1
    assert usage.gpu_hours == 3 + 2 + 2
    assert usage.held_seconds == 2700
    assert usage.active_seconds == 4500


@pytest.mark.parametrize(
    ("base", "seconds", "written"), [(HOLDING, 299, False), (HOLDING, 300, True), (STOPPED, 9999, False)]
)
def test_time_alone_seldom_causes_a_write(base, seconds, written):
    assert (decide_with(base, now=at(seconds)).status != base.status) == written


def test_a_clock_that_goes_back_neither_refunds_nor_charges_twice():
    observed = HOLDING
    for seconds in (3600, 1800, 3600):
        observed = after(replace(observed, now=at(seconds), summary=training(message=f"at {seconds}")))
        assert observed.status.usage.gpu_hours == 8


@pytest.mark.parametrize("concern", WARNING_TYPES)
def test_a_concern_is_a_condition_until_the_trainer_clears_it(concern):
    summaries = [TRAINING, training(concerns={concern: "a\nb"}), None, training(concerns={concern: ""})]
    observed = RUNNING
    seen = []
    for seconds, summary in enumerate(summaries):
        observed = after(replace(observed, summary=summary, now=at(seconds)))
        warning = condition(observed.status, concern)
        seen.append((warning.status, warning.message, warning.last_transition_time))
    assert seen == [("False", "", NOW), ("True", "a b", at(1)), ("True", "a b", at(1)), ("False", "", at(3))]


def test_a_refusal_is_not_blamed_on_an_earlier_preemption():
    stopped = after(replace(SUBMITTING, spec=SUSPENDED, job=MISSING, pods=(HEAD, leaving(WORKER))), **GONE)
    assert stopped.last_attempt.cause == "Preempted"
    assert condition(decide_with(stopped, **INVALID_SPEC).status, "Failed").reason == "BadInput"


ANSWER = training(save_answer=SaveAnswer(request="a", step=3))
ANSWERED = after(replace(RUNNING, summary=ANSWER))


@pytest.mark.parametrize(
    ("base", "changes", "action"),
    [
        (RUNNING, {}, RequestSave),
        (RUNNING, {"summary": ANSWER}, None),
        (ANSWERED, {"save_request": "b"}, RequestSave),
        (run_up(after(after(replace(ANSWERED, **ended("Failed"))))), {}, None),
        (SUBMITTING, {"job": ACTIVE, "summary": AttemptSummary(message="Loading")}, None),
        (STOPPING, {}, STOP),
    ],
    ids=["asked", "answered", "asked anew", "answered by an earlier attempt", "nothing to save", "stopping"],
)
def test_a_save_is_asked_for_until_it_is_answered(base, changes, action):
    assert action_type(decide_with(base, **({"save_request": "a"} | changes))) is action
