"""The shares of idle time, and the setting that is named for each kind of wait."""

import pytest

from nrl_trainer.metrics.idle_time import IdleMeter
from tests.support.common import spec

COLOCATED = {}
DISAGGREGATED = {"cluster": {"rollout": {"replicas": 2}}}
OVERLAPPING = DISAGGREGATED | {"rollout": {"maxStaleness": 2}}
WORKFLOW = {"workflow": {"name": "flow:play"}}


def timings(**seconds):
    return {f"{phase}Seconds": value for phase, value in seconds.items()} | {"stepSeconds": 999}


def measure(changes, busy, **seconds):
    meter = IdleMeter(spec(**changes))
    meter.add_step(timings(learn=1000), 2, 0)
    return meter.add_step(timings(**seconds), 2, 2 * busy)


def test_each_role_has_its_share():
    apart = measure(DISAGGREGATED, busy=5, generate=6, learn=3, save=1)
    assert (apart.trainer, apart.rollout, apart.waiting_for_rollouts) == (0.7, 0.5, 0.6)
    together = measure(COLOCATED, busy=5, generate=6, learn=3, save=1)
    assert (together.trainer, together.rollout) == (0.2, None)


@pytest.mark.parametrize(
    ("changes", "busy", "seconds", "advice"),
    [
        (COLOCATED, 5, {"generate": 5, "learn": 5, "sync": 0.1}, None),
        (COLOCATED, 5, {"generate": 5, "learn": 5, "score": 3}, "Raise cluster.rewards.replicas"),
        (COLOCATED, 5, {"generate": 5, "learn": 5, "score": 1, "save": 3}, "Raise checkpoints.everySteps"),
        (COLOCATED, 5, {"generate": 5, "learn": 5, "sync": 3}, "Raise training.batchSize"),
        (WORKFLOW, 1, {"generate": 5, "learn": 5}, "Raise cluster.episodes.replicas"),
        (WORKFLOW | {"sandbox": {}}, 1, {"generate": 5, "learn": 5}, "Raise sandbox.size"),
        (DISAGGREGATED, 5, {"generate": 5, "learn": 5}, "Raise rollout.maxStaleness"),
        (DISAGGREGATED, 50, {"generate": 50, "learn": 5}, "Raise cluster.rollout.replicas"),
        (DISAGGREGATED, 1, {"generate": 1, "learn": 20}, "Lower cluster.rollout.replicas"),
        (OVERLAPPING, 10, {"generate": 5, "learn": 5}, "Raise cluster.rollout.replicas"),
        (OVERLAPPING, 5, {"generate": 0, "learn": 5, "sync": 2}, "Raise rollout.weightSync.everySteps"),
        (OVERLAPPING, 9, {"generate": 0, "learn": 5, "evaluate": 4}, "Raise evaluation.everySteps"),
        (OVERLAPPING, 5, {"generate": 0.1, "learn": 5}, None),
    ],
)
def test_the_advice_names_the_setting_for_the_largest_wait(changes, busy, seconds, advice):
    measured = measure(changes, busy, **seconds).advice
    assert (measured and measured[: len(advice or "")]) == advice


def test_only_the_latest_steps_with_the_same_engines_count():
    meter = IdleMeter(spec(**DISAGGREGATED))
    results = [meter.add_step(timings(generate=10 if step < 10 else 0, learn=10), 2, 0) for step in range(20)]
    assert results[0] is None
    assert (results[9].steps, results[9].trainer) == (5, 0.5)
    assert (results[19].steps, results[19].trainer) == (5, 0)
    assert meter.add_step(timings(learn=1), 3, 0) is None
    quick = [meter.add_step(timings(learn=1), 3, 0) for _ in range(50)]
    assert (quick[-1].engines, quick[-1].steps, quick[-1].seconds) == (3, 30, 30)
