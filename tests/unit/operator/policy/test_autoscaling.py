"""The number of extra rollout pods, for given measurements and in a loop with a model of a run."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from nrl_api.status import IdleTime, Progress, RolloutScaling
from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Site
from nrl_operator.policy.actions import ScaleRollout
from nrl_operator.policy.autoscaling import NOT_ELASTIC
from nrl_operator.policy.cluster_state import ClusterState, WorkerGroup
from nrl_operator.policy.decide import decide
from tests.support.common import spec
from tests.support.operator.situations import (
    CLUSTER,
    ENGINE,
    HEAD,
    NEW,
    NOW,
    WORKER,
    after,
    at,
    ended,
    run_up,
    training,
)


def elastic_spec(max_replicas=4, max_staleness=0, **changes):
    return spec(cluster={"rollout": {"maxReplicas": max_replicas}}, rollout={"maxStaleness": max_staleness}, **changes)


def extra_pod(number, **changes):
    return replace(ENGINE, name=f"extra-{number}", uid=f"extra-{number}", is_extra=True, **changes)


def world(extra_pods):
    cluster = replace(CLUSTER, rollout_replicas=1, extra_group=WorkerGroup(2, extra_pods))
    return {"cluster": cluster, "pods": (HEAD, WORKER, ENGINE, *map(extra_pod, range(extra_pods)))}


def measured(waiting, busy, engines, steps=5, seconds=50):
    idle = IdleTime(
        trainer=waiting, rollout=1 - busy, waiting_for_rollouts=waiting, engines=engines, steps=steps, seconds=seconds
    )
    return training(progress=Progress(step=3, idle=idle))


def running(extra_pods, run_spec=None, step_seconds=None):
    """Returns a run whose size last changed two minutes ago."""
    observed = run_up(after(replace(NEW, spec=run_spec or elastic_spec())), **world(0))
    scaling = RolloutScaling(extra_pods=extra_pods, reason="Before", changed_at=NOW, step_seconds=step_seconds)
    return replace(observed.with_status(rollout_scaling=scaling), now=at(120), **world(extra_pods))


@pytest.mark.parametrize(
    ("extra_pods", "summary", "changes", "expected", "words"),
    [
        (0, measured(0.6, 0.6, 1), {}, 1, "Grew from 1 to 2 pods, since the trainer waited for rollouts 60%"),
        (3, measured(0.6, 0.6, 4), {}, 3, "Before"),  # At the maximum.
        (0, measured(0.6, 0.1, 1), {}, 0, "Before"),  # The wait is for tools.
        (0, measured(0.6, 0.6, 1, steps=2), {}, 0, "Before"),
        (0, measured(0.6, 0.6, 1, seconds=5), {}, 0, "Before"),
        (1, measured(0.6, 0.6, 1), {}, 1, "Before"),  # The last pod's engine has not been measured yet.
        (1, measured(0.15, 0.15, 2), {}, 1, "Before"),
        (1, measured(0.03, 0.03, 2), {}, 0, "Shrank from 2 to 1 pods, since the engines were idle 97%"),
        (1, measured(0.03, 0.03, 2), {"now": at(30)}, 1, "Before"),
        (1, measured(0.8, 0.1, 2), {}, 0, "Shrank"),
        (2, measured(0.03, 0.03, 2), {}, 1, "had not come"),
        (2, measured(0.6, 0.6, 3), {"cluster": None, "pods": ()}, 0, "stopped training"),
    ],
)
def test_the_size_follows_the_measurement(extra_pods, summary, changes, expected, words):
    scaling = decide(replace(running(extra_pods), summary=summary, **changes)).status.rollout_scaling
    assert scaling.extra_pods == expected
    assert words in scaling.reason


def test_the_cluster_is_brought_to_the_size_and_a_pod_that_is_not_ready_goes_first():
    grown = decide(replace(running(0), summary=measured(0.6, 0.6, 1)))
    assert grown.action == ScaleRollout(CLUSTER.uid, 1, (), "rollout-extra", 2)
    pods = (HEAD, WORKER, ENGINE, extra_pod(0, ready=False), extra_pod(1))
    shrunk = decide(replace(running(2), summary=measured(0.01, 0.01, 3), pods=pods))
    assert shrunk.action == ScaleRollout(CLUSTER.uid, 1, ("extra-0",), "rollout-extra", 2)


@pytest.mark.parametrize(("step_seconds_before", "expected"), [(10, 1), (15, 2), (5, 2)])
def test_no_more_pods_come_if_the_last_did_not_shorten_the_steps(step_seconds_before, expected):
    observed = replace(running(1, step_seconds=step_seconds_before), summary=measured(0.6, 0.6, 2, steps=5, seconds=50))
    assert decide(observed).status.rollout_scaling.extra_pods == expected


@pytest.mark.parametrize("has_node", [False, True])
def test_a_pod_that_does_not_start_is_given_up_and_is_not_asked_for_again_at_once(has_node):
    def size_at(observed, seconds):
        return decide(replace(observed, now=at(seconds))).status.rollout_scaling.extra_pods

    stuck = extra_pod(1, scheduled=has_node, started=False, ready=False, problem="stuck", created_at=at(1000))
    waiting = replace(running(2), summary=measured(0.6, 0.6, 2), pods=(HEAD, WORKER, ENGINE, extra_pod(0), stuck))
    assert size_at(waiting, 1800) == 2  # It may replace a pod that was lost long after the last change.
    assert size_at(waiting, 2000) == 1
    given_up = replace(after(replace(waiting, now=at(2000))), **world(1))
    assert size_at(given_up, 2800) == 1
    assert size_at(given_up, 3000) == 2


def test_a_pod_without_a_node_is_given_up_at_a_restart():
    pods = (HEAD, WORKER, ENGINE, extra_pod(0), extra_pod(1, scheduled=False, ready=False, problem="no node"))
    waiting = replace(running(2), summary=measured(0.6, 0.6, 2), pods=pods)
    failed = after(replace(waiting, **ended("Failed", cause="Crashed")))
    assert decide(failed).status.rollout_scaling.extra_pods == 1


def test_in_a_queue_only_an_elastic_cluster_grows():
    observed = replace(running(0, elastic_spec(queue="team")), summary=measured(0.6, 0.6, 1))
    fixed = decide(observed)
    assert fixed.status.rollout_scaling.reason == NOT_ELASTIC
    assert fixed.action is None
    elastic = decide(replace(observed, cluster=replace(observed.cluster, is_elastic=True)))
    assert elastic.action.replicas == 1


def test_the_extra_pods_are_an_empty_group_with_their_own_placement():
    spot = {"nodeSelector": {"capacity": "spot"}, "tolerations": [{"key": "spot", "operator": "Exists"}]}
    run_spec = spec(cluster={"rollout": {"maxReplicas": 3, "nodeSelector": {"zone": "a"}, "extraPods": spot}})
    cluster = objects.ray_cluster(NEW.owner, run_spec, Site(), 1, "token")
    _, base, extra = cluster["spec"]["workerGroupSpecs"]
    assert base["template"]["spec"]["nodeSelector"] == {"zone": "a"}
    assert extra["template"]["spec"]["nodeSelector"] == {"zone": "a", "capacity": "spot"}
    assert spot["tolerations"][0] in extra["template"]["spec"]["tolerations"]
    assert extra["template"]["metadata"]["labels"] == base["template"]["metadata"]["labels"]
    assert extra["rayStartParams"] == base["rayStartParams"]
    cluster["metadata"]["uid"] = "cluster-1"
    assert ClusterState.of(cluster).extra_group == WorkerGroup(index=2, replicas=0)
    assert not ClusterState.of(cluster).is_elastic


@pytest.mark.parametrize("seed", range(20))
def test_under_a_steady_load_with_noise_the_size_settles_without_flapping(seed):
    rng = random.Random(seed)
    max_staleness = rng.choice([0, 2])
    generation_seconds = 10 ** rng.uniform(0, 2.5)  # On one engine.
    learning_seconds = 10
    extra_pods = rng.randint(0, 11)
    observed = running(extra_pods, elastic_spec(12, max_staleness))
    sizes = []
    for round_number in range(40):
        sizes.append(1 + extra_pods)
        busy = generation_seconds / (1 + extra_pods) * rng.uniform(0.95, 1.05)
        wait = max(0, busy - learning_seconds) if max_staleness else busy
        step = wait + learning_seconds
        summary = measured(wait / step, busy / step, 1 + extra_pods, seconds=5 * step)
        observed = after(replace(observed, summary=summary, now=at(120 * (round_number + 1)), **world(extra_pods)))
        extra_pods = observed.status.rollout_scaling.extra_pods

    directions = {later > earlier for earlier, later in pairwise(sizes) if later != earlier}
    assert len(directions) <= 1, sizes
    assert wait / step < 0.35 or sizes[-1] == 12, sizes
    assert sizes[-1] == 1 or busy / step > 0.05, sizes
