"""A run with a workflow has episodes pods, and goes on without them, also on a cluster that was made before them."""

import json
from dataclasses import replace

import pytest

from nrl_api.status import MemoryEstimate
from nrl_operator.manifests import jobs, objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.policy.cluster_state import ClusterState
from nrl_operator.transfer.log_index import role_of
from tests.support.common import spec
from tests.support.operator.situations import (
    CLUSTER,
    HEAD,
    NEW,
    SILENT,
    SUBMIT,
    WORKER,
    after,
    ended,
    expect,
    leaving,
    on_dead_node,
    passed,
    run_up,
)

OWNER = Owner("ns", "run", "uid")
WORKFLOW = {"name": "agent:solve"}
EPISODES = replace(WORKER, name="p", uid="p", role="episodes")
BEGUN = after(replace(NEW, spec=spec(workflow=WORKFLOW)))
RUNNING = run_up(BEGUN, pods=(HEAD, WORKER, EPISODES))
WARM = after(after(replace(RUNNING, **ended("Failed", cause="Crashed"))), **SILENT)
OLDER_CLUSTER = replace(CLUSTER, has_episode_pods=False)


@pytest.mark.parametrize(
    ("cluster", "estimate", "replicas", "requests"),
    [
        ({}, None, 1, {"cpu": "250m", "memory": "2Gi"}),
        ({}, MemoryEstimate(episodes="1Gi"), 1, {"cpu": "250m", "memory": "1Gi"}),
        ({"episodes": {"replicas": 3, "cpu": 4, "memory": "6Gi"}}, None, 3, {"cpu": 4, "memory": "6Gi"}),
    ],
)
def test_the_group_and_its_requests(cluster, estimate, replicas, requests):
    run = spec(workflow=WORKFLOW, cluster={"rollout": {}} | cluster)
    document = objects.ray_cluster(OWNER, run, Site(), 1, "t", memory_estimate=estimate)
    groups = document["spec"]["workerGroupSpecs"]
    assert [group["groupName"] for group in groups] == ["trainer", "rollout", "episodes"]
    assert groups[2]["replicas"] == replicas
    assert groups[2]["template"]["spec"]["containers"][0]["resources"]["requests"] == requests
    assert "nrl-episodes" in groups[2]["rayStartParams"]["resources"]


def test_a_cluster_shows_whether_it_has_the_group():
    document = objects.ray_cluster(OWNER, spec(workflow=WORKFLOW), Site(), 1, "t")
    document["metadata"]["uid"] = "c"
    assert ClusterState.of(document).has_episode_pods
    document["spec"]["workerGroupSpecs"].pop()
    assert not ClusterState.of(document).has_episode_pods


@pytest.mark.parametrize(
    ("base", "cluster", "pods", "phase", "action", "words"),
    [
        (passed(BEGUN), CLUSTER, (), "Pending", None, "2 of 3"),
        (passed(BEGUN), CLUSTER, (EPISODES,), "Starting", SUBMIT, "Submitting"),
        (RUNNING, CLUSTER, (leaving(EPISODES),), "Running", None, "Training"),
        (RUNNING, CLUSTER, (), "Running", None, "Training"),
        (WARM, CLUSTER, (), "Recovering", None, "2 of 3"),
        (passed(BEGUN), OLDER_CLUSTER, (), "Starting", SUBMIT, "Submitting"),
        (RUNNING, OLDER_CLUSTER, (), "Running", None, "Training"),
        (WARM, OLDER_CLUSTER, (), "Recovering", SUBMIT, "Submitting"),
    ],
)
def test_decision(base, cluster, pods, phase, action, words):
    expect(base, {"cluster": cluster, "pods": (HEAD, WORKER, *pods)}, phase, action, words)


def test_a_dead_node_does_not_end_the_attempt():
    observed = after(replace(RUNNING, pods=(HEAD, WORKER, on_dead_node(EPISODES))))
    assert observed.open_attempt.number == 1


def test_an_older_image_is_told_nothing_of_them():
    limited = {"spec": {"containers": [{"name": "ray", "resources": {"limits": {"memory": "9Gi"}}}]}}
    run = spec(workflow=WORKFLOW)
    preflight = objects.preflight_pod(OWNER, run, Site(podTemplate=limited), 1)
    for config in (preflight["metadata"]["annotations"]["nrl.dev/assignment"], jobs.job_config(OWNER, run, 1).dumps()):
        told = json.loads(config)["spec"]
        assert told["workflow"] == WORKFLOW
        assert "episodes" not in told.get("cluster", {})
        assert "sandbox" not in told


def test_their_lines_in_the_log_have_their_role():
    assert role_of(b"(EpisodeWorker pid=7, ip=10.0.0.2) a") == "episodes"
