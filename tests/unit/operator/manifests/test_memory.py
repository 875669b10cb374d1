"""How the preflight's estimate of host memory becomes the pods' requests."""

import json
from dataclasses import replace

import pytest

from nrl_api.protocol.events import AttemptEnded, AttemptSummary
from nrl_api.rlprofile import ProfileSpec
from nrl_api.status import MemoryEstimate
from nrl_operator.manifests import memory, objects
from nrl_operator.manifests.inputs import Owner, Site
from tests.support.common import PROGRAM, spec
from tests.support.operator.situations import (
    CHECKING,
    CREATE,
    GPUS,
    PREFLIGHT_POD,
    RUNNING,
    STOPPED,
    TRAINING,
    action_type,
    after,
    decide_with,
    preflight_pod_with,
)

OWNER = Owner("ns", "run", "uid")
ESTIMATE = MemoryEstimate(head="3Gi", trainer="140Gi")


def passed(estimate, **changes):
    summary = AttemptSummary(ended=AttemptEnded(outcome="Succeeded", message="fine"), memory_estimate=estimate)
    return preflight_pod_with(0, "Completed", summary.model_dump_json(by_alias=True), **changes)


def site_with(resources):
    template = {"spec": {"containers": [{"name": "ray", "resources": resources}]}}
    return Site().with_profile(ProfileSpec.model_validate({"gpuPods": {"podTemplate": template}}))


def cluster(run, site=None, estimate=ESTIMATE):
    return objects.ray_cluster(OWNER, run, site or Site(), 1, "token", memory_estimate=estimate)


def memory_of(group):
    resources = group["template"]["spec"]["containers"][0]["resources"]
    return resources["requests"]["memory"], resources.get("limits", {}).get("memory")


def test_the_estimate_is_in_the_status_before_the_cluster_is_made_and_stays():
    decision = decide_with(CHECKING, **passed(ESTIMATE))
    assert action_type(decision) is CREATE
    assert decision.status.memory_estimate == ESTIMATE
    without_the_pod = after(replace(CHECKING, **passed(ESTIMATE)), preflights=())
    assert decide_with(without_the_pod).status.memory_estimate == ESTIMATE


@pytest.mark.parametrize("estimate", [MemoryEstimate(trainer="20Gi"), None])
def test_the_preflight_of_a_resume_replaces_it(estimate):
    stopped = replace(STOPPED, status=STOPPED.status.model_copy(update={"memory_estimate": ESTIMATE}))
    checking = after(replace(stopped, spec=spec()), preflights=(replace(PREFLIGHT_POD, attempt="2"),))
    decision = decide_with(checking, **passed(estimate, attempt="2"))
    assert action_type(decision) is CREATE
    assert decision.status.memory_estimate == estimate


def test_a_summary_with_a_size_that_is_none_is_passed_over():
    summary = {"ended": {"outcome": "Succeeded", "message": "fine"}, "memoryEstimate": {"trainer": "much"}}
    decision = decide_with(CHECKING, **preflight_pod_with(0, "Completed", json.dumps(summary)))
    assert action_type(decision) is CREATE
    assert decision.status.memory_estimate is None


def test_the_driver_gives_it_to_a_run_that_had_no_preflight_and_the_pods_stay():
    decision = decide_with(RUNNING, summary=TRAINING.model_copy(update={"memory_estimate": ESTIMATE}))
    assert decision.status.memory_estimate == ESTIMATE
    assert action_type(decision) is None


@pytest.mark.parametrize(
    ("own", "site", "estimate", "expected"),
    [
        (None, None, ESTIMATE, ("140Gi", None)),
        (None, None, None, ("64Gi", None)),
        ("200Gi", None, ESTIMATE, ("200Gi", "200Gi")),
        (None, site_with({"requests": {"memory": "1Ti"}}), ESTIMATE, ("1Ti", None)),
        (None, site_with({"limits": {"memory": "1Ti"}}), ESTIMATE, ("140Gi", "1Ti")),
        (None, site_with({"limits": {"memory": 2**37}}), ESTIMATE, ("131072Mi", 2**37)),
        (None, site_with({"limits": {"memory": "much"}}), ESTIMATE, ("140Gi", "much")),
    ],
)
def test_what_a_trainer_pod_requests(own, site, estimate, expected):
    run = spec(cluster={"trainer": {"gpus": 8, "memory": own}})
    (trainer,) = cluster(run, site, estimate)["spec"]["workerGroupSpecs"]
    assert memory_of(trainer) == expected


def test_the_head_and_its_object_store_follow_the_estimate():
    head = cluster(spec(cluster=GPUS), estimate=MemoryEstimate(head="10Gi"))["spec"]["headGroupSpec"]
    assert memory_of(head) == ("10Gi", None)
    assert head["rayStartParams"]["object-store-memory"] == str(4 * 2**30)


def test_the_estimate_is_no_part_of_the_template_hash():
    run = spec(cluster=GPUS)
    assert cluster(run)["metadata"]["annotations"] == cluster(run, estimate=None)["metadata"]["annotations"]


def test_the_preflight_is_told_of_a_limit_in_a_template():
    pod = objects.preflight_pod(OWNER, spec(cluster=GPUS), site_with({"limits": {"memory": "16Gi"}}), 1)
    config = json.loads(pod["metadata"]["annotations"]["nrl.dev/assignment"])
    assert config["spec"]["cluster"] == {"trainer": {"gpus": 8, "memory": "16384Mi"}}


@pytest.mark.parametrize(
    ("changes", "same"),
    [
        ({"training": {"steps": 7, "batchSize": 64}}, True),
        ({"model": {"name": "org/larger"}}, False),
        ({"model": {"lora": {"rank": 8}}}, False),
        ({"algorithm": {"name": "ppo"}}, False),
        ({"algorithm": {"kl": {"coefficient": 0.1}}}, False),
    ],
)
def test_pods_are_sized_for_the_models(changes, same):
    assert (memory.sizing_hash(spec(**changes)) == memory.sizing_hash(spec())) is same


@pytest.mark.parametrize("changes", [PROGRAM, {"cluster": {"trainer": {"memory": "8Gi"}}}])
def test_a_run_that_takes_no_estimate_needs_no_sizing(changes):
    assert memory.sizing_hash(spec(**changes)) is None
