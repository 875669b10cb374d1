"""Runs whose hardware the operator changes: more and fewer rollout pods, and another choice for the trainer."""

import json

import pytest

from e2e.chaos_runs import causes
from e2e.cluster import kueue
from e2e.cluster.shell import kubectl, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
SMALL = {"cpu": "100m"}
ENDLESS = {"training": {"steps": 10_000, "batchSize": 6}, "retries": {"infrastructure": 0, "application": 0}}


def extra_pods(run):
    pods = run.pods("rollout").items()
    return [name for name, pod in pods if pod["metadata"]["labels"]["ray.io/group"] == "rollout-extra"]


def wait_for_engines(run, count):
    def has_trained_with_them(status):
        return status.get("progress", {}).get("idle", {}).get("engines") == count

    return run.wait(f"steps with {count} engines", has_trained_with_them, 400)


def test_a_run_with_slow_rollouts_grows_outlasts_the_loss_of_a_pod_and_shrinks(new_chaos_run):
    rollout_pods = SMALL | {"maxReplicas": 3, "extraPods": {"tolerations": [{"key": "spot", "operator": "Exists"}]}}
    run = new_chaos_run("elastic", cluster={"rollout": rollout_pods}, **ENDLESS)
    run.orders.give("slow_generation", "always")
    run.apply()
    status = wait_for_engines(run, 3)
    print(status["rolloutScaling"], status["progress"]["idle"])
    assert status["rolloutScaling"]["reason"].startswith("Grew from 2 to 3 pods, since the trainer waited for rollouts")
    assert "Rollout pods:" in run.nrl("status", run.name)
    lost, _ = extra_pods(run)
    assert {"key": "spot", "operator": "Exists"} in run.pods()[lost]["spec"]["tolerations"]

    run.destroy(lost)
    wait_for_engines(run, 2)
    wait_for_engines(run, 3)

    run.orders.give("quick_generation", "always")
    (run.orders.folder / "do-slow_generation").unlink()
    status = wait_for_engines(run, 1)
    print(status["rolloutScaling"], status["progress"]["idle"])
    assert status["rolloutScaling"]["reason"].startswith("Shrank from 2 to 1 pods")
    until("the extra pods to go", lambda: not extra_pods(run))
    assert causes(status) == [None]
    assert run.repeated_steps() == []
    assert run.full_log().count("has joined") == 4  # The first engine, two more and a replacement: it never flapped.
    steps = [row["step"] for row in run.directory.metrics()]
    assert steps == list(range(1, len(steps) + 1))


def test_under_kueue_the_extra_pods_stay_within_the_quota(new_chaos_run):
    """The run's own pods ask for 320m, so the quota has room for one more."""
    with kueue.installed(elastic_jobs=True):
        kueue.create_queue("team", {"cpu": "450m", "memory": "100Gi"})
        run = new_chaos_run("within", cluster={"rollout": SMALL | {"maxReplicas": 3}}, queue="team", **ENDLESS)
        run.orders.give("slow_generation", "always")
        run.apply()
        wait_for_engines(run, 2)
        until("a request for a third pod", lambda: len(extra_pods(run)) == 2, 200)
        run.wait_for_more_steps(5)
        assert sum("nodeName" in run.pods()[name]["spec"] for name in extra_pods(run)) == 1
        queue = json.loads(kubectl("get", "clusterqueue/team", "--output=json"))["status"]
        assert {"name": "cpu", "total": "420m", "borrowed": "0"} in queue["flavorsUsage"][0]["resources"]

        kueue.create_queue("team", {"cpu": "550m", "memory": "100Gi"})
        assert causes(wait_for_engines(run, 3)) == [None]
        run.nrl("delete", run.name)
        run.wait_until_pods_are_gone()


def test_a_run_whose_first_choice_never_comes_trains_on_its_second_and_resumes_on_its_first(new_chaos_run):
    node = kubectl("get", "nodes", "--output=jsonpath={.items[1].metadata.name}")
    alternatives = [{"replicas": 2, "nodeSelector": {}}]
    trainer = {"nodeSelector": {"test-hardware": "rare"}, "alternatives": alternatives, "waitSeconds": 15}
    run = new_chaos_run("fallback", cluster={"trainer": trainer}, **ENDLESS).apply()
    status = run.wait_for_training(attempt=2)
    assert causes(status) == ["HardwareUnavailable", None]
    assert status["attempts"][1]["alternative"] == 0
    assert len(run.pods("trainer")) == 2

    run.nrl("stop", run.name)
    kubectl("label", "node", node, "test-hardware=rare")
    try:
        run.nrl("resume", run.name)
        status = run.wait_for_training(attempt=3)
        assert "alternative" not in status["attempts"][-1]
        assert status["attempts"][-1]["resumedFrom"] >= 2
        assert len(run.pods("trainer")) == 1
    finally:
        kubectl("label", "node", node, "test-hardware-")
