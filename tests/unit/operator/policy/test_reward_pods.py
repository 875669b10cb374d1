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
    after,
    ended,
    expect,
    leaving,
    look,
    on_dead_node,
    passed,
    restarted,
    run_up,
)


def judged(**cluster):
    pods = {"rewards": {"replicas": 2, "cpu": 4}, "auxiliary": {"gpus": 1}} | cluster
    return spec(rewards=[JUDGE], auxiliaryModels=[TEACHER], cluster=pods)


GRADER, OTHER = (replace(WORKER, name=f"r{at}", uid=f"r{at}", role="rewards") for at in range(2))
ORACLE = replace(WORKER, name="x", uid="x", role="auxiliary", gpus=1)
BEGUN = after(replace(NEW, spec=judged()))
RUNNING = run_up(BEGUN, pods=(HEAD, WORKER, GRADER, OTHER, ORACLE))
WARM = after(after(replace(RUNNING, **ended("Failed", cause="Crashed"))), **SILENT)


def test_each_role_has_its_group_and_only_the_model_has_a_gpu():
    groups = objects.ray_cluster(Owner("ns", "run", "uid"), judged(), Site(), 1, "t")["spec"]["workerGroupSpecs"]
    rays = [group["template"]["spec"]["containers"][0] for group in groups]
    assert [(each["groupName"], each["replicas"]) for each in groups] == [
        ("trainer", 1),
        ("rewards", 2),
        ("auxiliary", 1),
    ]
    assert [ray["resources"].get("limits") for ray in rays] == [None, None, {"nvidia.com/gpu": 1}]
    assert (rays[1]["resources"]["requests"]["cpu"], RUNNING.status.usage.gpus) == (4, 1)


def test_kept_pods_suit_only_a_run_with_as_many():
    others = judged(rewards={"replicas": 3, "cpu": 4}), judged(auxiliary={"gpus": 1, "replicas": 2})
    assert len({objects.template_hash(each, Site()) for each in (judged(), *others)}) == 3


@pytest.mark.parametrize(
    ("base", "pods", "phase", "action", "words"),
    [
        (passed(BEGUN), (GRADER, ORACLE), "Pending", None, "4 of 5"),
        (RUNNING, (leaving(GRADER), ORACLE), "Running", None, "Training"),
        (RUNNING, (restarted(GRADER), OTHER, ORACLE), "Running", None, "Training"),
        (WARM, (leaving(GRADER), OTHER, ORACLE), "Recovering", SUBMIT, "Submitting"),
        (WARM, (GRADER, OTHER), "Recovering", None, "4 of 5"),
    ],
)
def test_decision(base, pods, phase, action, words):
    expect(base, {"cluster": CLUSTER, "pods": (HEAD, WORKER, *pods)}, phase, action, words)


@pytest.mark.parametrize(
    ("pod", "more", "cause"),
    [
        (leaving(ORACLE), {}, "Preempted"),
        (on_dead_node(ORACLE), {}, "NodeLost"),
        (restarted(ORACLE, "OOMKilled"), ended("Failed", cause="Crashed"), "OutOfHostMemory"),
    ],
)
def test_what_happens_to_an_auxiliary_pod_ends_the_attempt(pod, more, cause):
    status = look(RUNNING, pods=(HEAD, WORKER, GRADER, OTHER, pod), **more).status
    assert status.attempts[0].cause == cause
    assert "auxiliary pod x" in status.attempts[0].message


def test_a_leaving_auxiliary_pod_has_the_run_saved():
    stopping = after(replace(RUNNING, pods=(HEAD, WORKER, GRADER, OTHER, leaving(ORACLE))))
    assert look(stopping).action is STOP


def test_their_lines_in_the_log_have_roles():
    assert [role_of(b"(%b pid=7, ip=10.0.0.2) a" % name) for name in (b"RewardWorker", b"Oracle")] == [
        "rewards",
        "auxiliary",
    ]
