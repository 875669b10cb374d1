"""An attempt goes on without a reward pod, and not without an auxiliary one."""

from dataclasses import replace

import pytest

from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.transfer.log_index import role_of
from tests.support.bad_specs.rewards import JUDGE, TEACHER
from tests.support.common import spec
from tests.support.operator.situations import (
    CLUSTER,
    HEAD,
    NEW,
    SILENT,
    STOP,
    SUBMIT,
    WORKER,
    action_type,
    after,
    decide_with,
    ended,
    expect,
    leaving,
    on_dead_node,
    passed,
    restarted,
    run_up,
)


def judged(**cluster):
    pods = {"rewards": {"replicas": 2, "cpu": 4}, "auxiliary": {"gpus": 1}} | cluster
    return spec(rewards=[JUDGE], auxiliaryModels=[TEACHER], cluster=pods)


REWARD_POD, OTHER = (replace(WORKER, name=f"r{index}", uid=f"r{index}", role="rewards") for index in range(2))
AUXILIARY = replace(WORKER, name="x", uid="x", role="auxiliary", gpus=1)
BEGUN = after(replace(NEW, spec=judged()))
RUNNING = run_up(BEGUN, pods=(HEAD, WORKER, REWARD_POD, OTHER, AUXILIARY))
WARM = after(after(replace(RUNNING, **ended("Failed", cause="Crashed"))), **SILENT)


def test_each_role_has_its_group_and_only_the_model_has_a_gpu():
    groups = objects.ray_cluster(Owner("ns", "run", "uid"), judged(), Site(), 1, "t")["spec"]["workerGroupSpecs"]
    rays = [group["template"]["spec"]["containers"][0] for group in groups]
    assert [(group["groupName"], group["replicas"]) for group in groups] == [
        ("trainer", 1),
        ("rewards", 2),
        ("auxiliary", 1),
    ]
    assert [ray["resources"].get("limits") for ray in rays] == [None, None, {"nvidia.com/gpu": 1}]
    assert rays[1]["resources"]["requests"]["cpu"] == 4
    assert RUNNING.status.usage.gpus == 1


def test_kept_pods_suit_only_a_run_with_as_many():
    variants = judged(rewards={"replicas": 3, "cpu": 4}), judged(auxiliary={"gpus": 1, "replicas": 2})
    assert len({objects.template_hash(run, Site()) for run in (judged(), *variants)}) == 3


@pytest.mark.parametrize(
    ("base", "pods", "phase", "action", "words"),
    [
        (passed(BEGUN), (REWARD_POD, AUXILIARY), "Pending", None, "4 of 5"),
        (RUNNING, (leaving(REWARD_POD), AUXILIARY), "Running", None, "Training"),
        (RUNNING, (restarted(REWARD_POD), OTHER, AUXILIARY), "Running", None, "Training"),
        (WARM, (leaving(REWARD_POD), OTHER, AUXILIARY), "Recovering", SUBMIT, "Submitting"),
        (WARM, (REWARD_POD, OTHER), "Recovering", None, "4 of 5"),
    ],
)
def test_decision(base, pods, phase, action, words):
    expect(base, {"cluster": CLUSTER, "pods": (HEAD, WORKER, *pods)}, phase, action, words)


@pytest.mark.parametrize(
    ("pod", "more", "cause"),
    [
        (leaving(AUXILIARY), {}, "Preempted"),
        (on_dead_node(AUXILIARY), {}, "NodeLost"),
        (restarted(AUXILIARY, "OOMKilled"), ended("Failed", cause="Crashed"), "OutOfHostMemory"),
    ],
)
def test_what_happens_to_an_auxiliary_pod_ends_the_attempt(pod, more, cause):
    status = decide_with(RUNNING, pods=(HEAD, WORKER, REWARD_POD, OTHER, pod), **more).status
    assert status.attempts[0].cause == cause
    assert "auxiliary pod x" in status.attempts[0].message


def test_a_leaving_auxiliary_pod_has_the_run_saved():
    stopping = after(replace(RUNNING, pods=(HEAD, WORKER, REWARD_POD, OTHER, leaving(AUXILIARY))))
    assert action_type(decide_with(stopping)) is STOP


def test_their_lines_in_the_log_have_roles():
    roles = {b"RewardWorker": "rewards", b"AuxiliaryModelWorker": "auxiliary", b"Oracle": "auxiliary"}
    assert {actor: role_of(b"(%b pid=7, ip=10.0.0.2) a" % actor) for actor in roles} == roles
