"""The real Kueue, and two runs without any gang scheduler."""

import json

import pytest

from e2e.chaos_runs import causes
from e2e.cluster import addons, kueue
from e2e.cluster.shell import CommandFailed, kubectl, until
from e2e.runs import operator_image
from tests.support.bad_specs.sites import profile
from tests.support.common import AS_PROGRAM

pytestmark = pytest.mark.slow
SMALL = {"cpu": "100m"}


@pytest.fixture
def queue():
    """Gives a queue with room for one run: each asks for 220m or 320m, with the reporter."""
    with kueue.installed():
        kueue.create_queue("team", {"cpu": "400m", "memory": "100Gi"})
        addons.apply(profile("queued", queue="team", priority="low"))
        yield "team"
        kubectl("delete", "rlprofile", "queued")


def admitted(queue):
    return json.loads(kubectl("get", "clusterqueue", queue, "--output=json"))["status"]["admittedWorkloads"]


@pytest.mark.timeout(1800)
def test_a_run_waits_for_quota_and_one_that_is_preempted_repeats_no_step(queue, new_chaos_run):
    first = new_chaos_run("first", profile="queued", retries={"infrastructure": 0}, training={"steps": 250}).apply()
    first.wait_for_training()

    program = AS_PROGRAM | {"entrypoint": ["true"]}
    second = new_chaos_run("second", **program, profile="queued", cluster={"rollout": SMALL}).apply()
    status = second.wait_for_message("insufficient unused quota for cpu")
    assert status["phase"] == "Queued"
    assert status["queue"] == queue
    assert second.objects("pods") == []
    with pytest.raises(CommandFailed, match=r"spec\.cluster\.rollout\.replicas.*a run with a queue"):
        second.kubectl("scale", "rlrun", second.name, "--replicas=2")
    second.nrl("stop", second.name)

    urgent = new_chaos_run("urgent", **program, queue=queue, priority="high").apply()
    status = first.wait_for_phase("Queued")
    assert status["checkpoints"][0]["step"] == status["progress"]["step"] < 250
    urgent.wait_for_phase("Succeeded")
    first.wait_for_training(attempt=2)
    second.kubectl("patch", "rlrun", second.name, "--type=merge", '--patch={"spec": {"suspend": false}}')
    second.wait_for_phase("Queued")
    status = first.finish()
    assert causes(status) == ["Preempted", None]
    assert first.repeated_steps() == []
    assert sum(status["retries"].values()) == 0
    second.wait_for_phase("Succeeded")
    until("the quota to return", lambda: admitted(queue) == 0)


@pytest.mark.timeout(1800)
def test_a_full_default_queue_holds_the_preflight_back_and_not_the_services(queue, new_chaos_run):
    room = {"cpu": "2", "memory": "100Gi"}
    kueue.create_queue("default", room | {"cpu": "0"})
    server = {"name": "server", "image": operator_image(), "port": 8000, "cpu": "10m"}
    services = [server | {"command": ["python", "-m", "http.server"]}]
    run = new_chaos_run("defaulted", services=services, training={"steps": 20}).apply()
    status = run.wait_for_message("insufficient")
    assert status["phase"] == "Queued"
    assert status["message"].startswith("The preflight pod is waiting in the queue default")

    kueue.create_queue("default", room)
    assert run.wait_for_training()["queue"] == "default"
    assert "kueue.x-k8s.io/managed" not in run.pods()[run.pod("service")]["metadata"]["labels"]
    assert causes(run.finish()) == [None]
    assert "Step 20/" in run.nrl("logs", run.name)


@pytest.fixture
def two_seats():
    """Puts one made-up device on each node, and gives a container that asks for it."""

    def offer(count):
        for node in kubectl("get", "nodes", "--output=name").split():
            patch = {"status": {"capacity": {"example.com/seat": count}, "allocatable": {"example.com/seat": count}}}
            kubectl("patch", node, "--subresource=status", "--type=merge", f"--patch={json.dumps(patch)}")

    offer("1")
    yield {"name": "ray", "resources": {"limits": {"example.com/seat": 1}}}
    offer(None)


@pytest.mark.timeout(1200)
def test_two_runs_that_each_hold_half_both_finish(new_chaos_run, two_seats):
    """Each needs both nodes, and each gets one first: its other pod is gated until both have theirs."""
    runs = []
    nodes = [name.removeprefix("node/") for name in kubectl("get", "nodes", "--output=name").split()]
    for name, (own_node, other_node) in {"left": nodes, "right": nodes[::-1]}.items():

        def pinned_to(node, **pod_fields):
            pod = {"containers": [two_seats], **pod_fields}
            return SMALL | {"nodeSelector": {"kubernetes.io/hostname": node}, "podTemplate": {"spec": pod}}

        cluster = {
            "trainer": pinned_to(own_node),
            "rollout": pinned_to(other_node, schedulingGates=[{"name": "example.com/test"}]),
        }
        changes = {"entrypoint": ["true"], "cluster": cluster, "deadlines": {"gangSeconds": 60}}
        runs.append(new_chaos_run(name, **AS_PROGRAM | changes).apply())

    def holds_a_seat(run):
        pods = run.pods("trainer").values()
        return bool(pods) and all(pod["spec"].get("nodeName") for pod in pods)

    until("each to hold a seat", lambda: all(map(holds_a_seat, runs)))
    messages = set()

    def both_succeed():
        for run in runs:
            for name, pod in run.pods("rollout").items():
                if pod["spec"].get("schedulingGates"):
                    run.kubectl("patch", "pod", name, "--type=merge", '--patch={"spec": {"schedulingGates": null}}')
        statuses = [run.status for run in runs]
        messages.update(status["message"] for status in statuses)
        return all(status["phase"] == "Succeeded" for status in statuses)

    until("both to succeed", both_succeed, 900, every=1)
    assert any("Gave back its pods" in text and "Insufficient example.com/seat" in text for text in messages)
    assert [causes(run.status) for run in runs] == [[None], [None]]
