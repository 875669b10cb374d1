"""The runs of a sweep take turns, and the losers stop."""

from dataclasses import replace

import pytest

from nrl_api.status import Evaluated, Progress
from nrl_operator.policy.decide import decide
from nrl_operator.policy.peer_state import PeerState
from tests.support.common import spec
from tests.support.operator.situations import (
    CHECK,
    GONE,
    NEW,
    STOP,
    after,
    at,
    condition,
    ended,
    expect,
    run_up,
    training,
)

MEMBER = replace(NEW, sweep="lr", created_at="2", spec=spec(sweep={"maxRunning": 2}))
ACTIVE = PeerState("a", "3", sweep="lr", is_active=True)
OLDER = PeerState("z", "1", sweep="lr", awaits_its_turn=True)
NEWER = PeerState("b", "3", sweep="lr", awaits_its_turn=True)


@pytest.mark.parametrize(
    ("peers", "starts"),
    [
        ((ACTIVE,), True),
        ((ACTIVE, ACTIVE), False),
        ((ACTIVE, OLDER), False),
        ((ACTIVE, NEWER, NEWER), True),
        ((ACTIVE, replace(NEWER, created_at="2")), False),  # Of the same second, and before it by name.
        ((ACTIVE, replace(OLDER, awaits_its_turn=False)), True),  # It is stopped, or has ended.
        ((ACTIVE, replace(ACTIVE, sweep="another")), True),
    ],
)
def test_a_run_starts_when_its_turn_has_come(peers, starts):
    expected = ("Pending", CHECK, "Checking") if starts else ("Queued", None, "in the sweep lr, which runs 2 at a time")
    expect(MEMBER, {"peers": peers}, *expected)


def test_waiting_for_its_turn_does_not_count_towards_a_deadline():
    limited = replace(MEMBER, spec=spec(sweep={"maxRunning": 1}, deadlines={"runSeconds": 60, "startSeconds": 60}))
    started = after(replace(after(replace(limited, peers=(ACTIVE,))), peers=(), now=at(86400)))
    expect(started, {}, "Pending", CHECK, "Checking")


def halving(keep_share=0.5, **changes):
    rule = {"stopLosers": {"atSteps": [4, 8], "keepShare": keep_share}}
    return spec(data={"eval": [{"path": "org/held"}]}, evaluation={"everySteps": 5}, sweep=rule, **changes)


def evaluated(rewards, step=6):
    evaluations = [Evaluated(step=at, metrics={"eval/test/reward": reward}) for at, reward in rewards.items()]
    return training(progress=Progress(step=step, total_steps=20), evaluations=evaluations)


def rivals(*values, step=4):
    return tuple(PeerState(f"p{index}", sweep="lr", scores={step: value}) for index, value in enumerate(values))


RUNNING = run_up(after(replace(MEMBER, spec=halving())))
SCORED = replace(RUNNING, summary=evaluated({0: 0.9, 5: 0.5}))


@pytest.mark.parametrize(
    ("values", "keep_share", "loses"),
    [
        ((), 0.1, False),
        ((0.6,), 0.5, True),
        ((0.5,), 0.5, False),  # A tie is no loss.
        ((0.6, 0.4), 0.5, False),
        ((0.6, 0.4), 0.3, True),
        ((0.7, 0.6, 0.4), 0.5, True),
        ((0.7, 0.6, 0.6), 1, False),
    ],
)
def test_a_run_outside_the_best_share_is_stopped(values, keep_share, loses):
    expected = ("Suspending", STOP, "Saving") if loses else ("Running", None, "Training")
    expect(SCORED, {"peers": rivals(*values), "spec": halving(keep_share)}, *expected)


def test_less_is_better_for_a_loss():
    criterion = {"best": {"metric": "eval/test/reward", "mode": "min"}}
    running = run_up(after(replace(MEMBER, spec=halving(checkpoints=criterion))))
    expect(running, {"summary": SCORED.summary, "peers": rivals(0.6)}, "Running", None, "Training")
    expect(running, {"summary": SCORED.summary, "peers": rivals(0.4)}, "Suspending", STOP, "Saving")


def test_only_the_latest_comparison_counts_and_earlier_results_are_kept():
    later = replace(after(SCORED), summary=evaluated({0: 0.9, 10: 0.7}, step=11), peers=rivals(0.6))
    status = decide(later).status
    assert status.phase == "Running"
    assert [(score.step, score.value) for score in status.sweep.scores] == [(4, 0.5), (8, 0.7)]


def test_a_run_at_its_last_step_finishes():
    expect(RUNNING, {"summary": evaluated({5: 0.5}, step=20), "peers": rivals(0.6)}, "Running", None, "Training")


def test_a_loser_stays_stopped_until_it_is_resumed_and_is_then_left_alone():
    stopping = after(replace(SCORED, peers=rivals(0.6)))
    stopped = after(after(replace(stopping, **ended("Stopped", summary=SCORED.summary)), **GONE))
    assert stopped.status.phase == "Suspended"
    assert stopped.status.message == "Stopped by its sweep: at step 4, its eval/test/reward of 0.5 is in place 2 of 2"
    assert condition(stopped.status, "Ready").status == "True"
    expect(stopped, {"spec": halving(ttlSecondsAfterFinished=5), "generation": 2}, "Suspended", None, "by its sweep")
    expect(stopped, {"spec": spec(), "generation": 2}, "Suspended", None, "by its sweep")

    resumed = run_up(after(replace(stopped, spec=halving(resume={"count": 1}), generation=2)), summary=SCORED.summary)
    expect(resumed, {}, "Running", None, "Training")
    assert resumed.status.sweep.stopped is None
