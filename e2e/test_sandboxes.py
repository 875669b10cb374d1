"""Runs with sandbox pods and episodes pods. Every address that is tried here is a pod of the test's own run."""

import json
import random
import re
import shutil
import statistics
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import yaml

from e2e.chaos_runs import causes
from e2e.cluster import addons, images, kueue, providers, tools
from e2e.cluster.shell import CHECKOUT, WORKSPACE, CommandFailed, kubectl, until
from e2e.runs import OPERATOR_DEPLOYMENT, OPERATOR_PODS, PROJECT, wait_for_operator
from e2e.sandbox_workflows import TIMED_EPISODES
from e2e.test_network_policies import address, reaches
from nrl_api.protocol.sandbox_pods import AGENT_PORT
from tests.support.common import write_rows

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
EXAMPLE = CHECKOUT / "examples" / "coding-agent.yaml"
POOL = {"size": 3, "cpu": "10m", "memory": "128Mi"}


@pytest.fixture
def new_sandbox_run(new_chaos_run):
    """Makes tiny runs whose workflow uses a sandbox in each of two turns."""
    shutil.copy(Path(__file__).with_name("sandbox_workflows.py"), WORKSPACE / PROJECT)

    def make(name, function="count_vowels", sandbox=None, **changes):
        base = {
            "rewards": None,
            "workflow": {"name": f"{PROJECT}.sandbox_workflows:{function}", "retries": 0},
            "sandbox": POOL | (sandbox or {}),
            "training": {"steps": 10_000, "batchSize": 2, "learningRate": 0.003},
            "retries": {"infrastructure": 0, "application": 0},
        }
        return new_chaos_run(name, **base | changes)

    return make


def ready_sandboxes(run):
    def is_ready(pod):
        return any(state.get("ready") for state in pod["status"].get("containerStatuses", ()))

    return sorted(name for name, pod in run.pods("sandbox").items() if is_ready(pod))


@contextmanager
def killing_sandboxes(run, mean_seconds):
    """Kills or deletes a random sandbox pod again and again once the run trains. Gives the list of those pods."""
    rng = random.Random(0)
    killed = []
    done = threading.Event()

    def keep_killing():
        while not done.wait(rng.uniform(0, 2 * mean_seconds)):
            with suppress(CommandFailed):  # The pod has gone by itself.
                if run.status.get("phase") == "Running" and (pods := ready_sandboxes(run)):
                    pod = rng.choice(pods)
                    if rng.random() < 0.5:
                        run.destroy(pod)
                    else:
                        run.kubectl("delete", "pod", pod, "--wait=false")
                    killed.append(pod)

    thread = threading.Thread(target=keep_killing)
    thread.start()
    try:
        yield killed
    finally:
        done.set()
        thread.join()


@contextmanager
def without_the_operator():
    kubectl("scale", *OPERATOR_DEPLOYMENT, "--replicas=0")
    try:
        kubectl("delete", "pods", *OPERATOR_PODS, "--force", "--grace-period=0")
        yield
    finally:
        kubectl("scale", *OPERATOR_DEPLOYMENT, "--replicas=1")
        wait_for_operator()


def results(directory, steps):
    """Returns what each step's rewards decide. The gradient shows a single episode's."""
    rows = directory.metrics()[:steps]
    assert len(rows) == steps
    return [(row["reward"], row["rewardErrors"], row["gradNorm"]) for row in rows]


def test_the_coding_agent_trains_and_killing_its_sandboxes_changes_no_reward(new_chaos_run):
    document = yaml.safe_load(EXAMPLE.read_text())
    steps = document["spec"]["training"]["steps"]
    outcomes = []
    for name, mean_seconds in (("coding", 10**6), ("coding-killed", 6)):
        run = new_chaos_run(name)
        run.nrl("launch", "-f", EXAMPLE, f"--name={run.name}")
        with killing_sandboxes(run, mean_seconds) as killed:
            status = run.wait("its end", lambda status: status.get("phase") == "Succeeded", 800)
        run.wait_until_pods_are_gone()
        assert causes(status) == [None]
        outcomes.append(results(run.directory, steps))
        print(f"{len(killed)} sandboxes were killed. Rewards, errors and gradients: {outcomes[-1]}")
    assert len(killed) >= 3
    assert outcomes[0] == outcomes[1]
    assert any(0 < reward < 1 for reward, _, _ in outcomes[0])


def test_lost_pods_change_no_reward_and_no_sandbox_outlives_its_run(new_sandbox_run):
    steps = 16
    training = {"steps": steps, "batchSize": 2, "learningRate": 0.003}
    calm = new_sandbox_run("calm", training=training, keepClusterSeconds=600).apply()
    calm.wait_for_phase("Succeeded")
    until("the kept cluster's sandboxes to go", lambda: not calm.pods("sandbox"))
    assert calm.pods("episodes")
    expected = results(calm.directory, steps)
    assert len({reward for reward, _, _ in expected}) > 3
    calm.nrl("delete", calm.name)

    run = new_sandbox_run("shaken").apply()
    with killing_sandboxes(run, mean_seconds=3) as killed:
        run.wait_for_step(4)
        assert run.nrl("exec", run.name, "--role=episodes", "--", "uname", "-n").strip() == run.pod("episodes")
        run.destroy(run.pod("episodes"))
        run.wait_for_more_steps(3)
        evicted = run.pod("episodes")
        run.evict(evicted)
        run.kubectl("wait", "pod", evicted, "--for=delete", "--timeout=60s")
        run.wait_for_more_steps(3)
        run.wait_for_step(steps)
    replays = sum(row["replays"] for row in run.directory.metrics())
    print(f"{len(killed)} sandboxes were killed, and {replays:.0f} episodes were replayed")
    assert replays >= 3
    assert results(run.directory, steps) == expected

    until("a full pool", lambda: len(ready_sandboxes(run)) == POOL["size"])
    run.wait_for_more_steps()
    directory = run.directory
    with without_the_operator():
        run.destroy(run.pod("sandbox"))
        finished = len(directory.metrics())
        until(
            "steps without the operator", lambda: len(directory.metrics()) >= finished + 3, 200
        )  # Lockstep waits 90 s.
    until("a full pool", lambda: len(ready_sandboxes(run)) == POOL["size"])

    run.nrl("stop", run.name)
    assert causes(run.status) == [None]
    assert run.objects("pods") == []
    run.nrl("resume", run.name)
    until("new sandboxes", lambda: ready_sandboxes(run))
    with without_the_operator():
        run.kubectl("delete", "rlrun", run.name)
        run.wait_until_pods_are_gone()


def test_rows_get_their_own_images_and_a_sandbox_has_nothing_of_the_run(new_sandbox_run):
    provider = providers.current()
    provider.load(images.as_root())
    row_images = {
        "plain": None,
        "root": images.as_root().reference,
        "no-python": images.controller(tools.kuberay()).reference,
        "missing": "localhost/missing:1",
    }
    rows = [{"question": "1+1?", "task": "time", "image": None}] * (TIMED_EPISODES // 2)
    rows += [{"question": "1+1?", "task": task, "image": image} for task, image in row_images.items()]
    write_rows(WORKSPACE / PROJECT / "tasks.jsonl", rows)
    never_pull = {"spec": {"containers": [{"name": "sandbox", "imagePullPolicy": "Never"}]}}
    run = new_sandbox_run(
        "images",
        "inspect",
        sandbox={"imageColumn": "image", "podTemplate": never_pull, "size": 4},
        data={"train": {"path": f"{PROJECT}/tasks.jsonl"}, "shuffle": False},
        algorithm={"groupSize": 2},
        training={"steps": 1, "batchSize": len(rows)},
    ).apply()
    run.wait_for_phase("Running")

    def all_reports():
        assert run.status["phase"] == "Running"
        log = run.directory.log(1).read_text()
        reports = {task: json.loads(facts) for task, facts in re.findall(r"report (\S+): (.*[]}\"])", log)}
        assert len(run.pods("sandbox")) <= 4
        return reports if len(reports) == len(row_images) + 1 else None

    reports = until("a report of each row", all_reports, 200)
    confined = {"user": 1000, "root_is_read_only": True, "has": [], "variables": [], "files": [], "resolves": False}
    assert reports["plain"] == confined
    assert reports["root"] == confined | {"has": ["/task"]}
    assert re.search(r"imageColumn: no sandbox with \S+ came up: a sandbox's image needs python3", reports["no-python"])
    assert "no sandbox with localhost/missing:1 came up: the image cannot be pulled" in reports["missing"]
    assert "report plain" in run.nrl("logs", run.name, "--role=episodes")
    first, second = (statistics.median(times) for times in zip(*reports["time"], strict=True))
    print(f"A hand-over with a first command took {first} ms, and a second command {second} ms: {reports['time']}")
    assert first < 100

    until("a full pool", lambda: len(ready_sandboxes(run)) == 4)
    sandbox, neighbour, spare, _ = ready_sandboxes(run)
    head = address(run, run.pod("head"), 6379)
    assert reaches(run, run.pod("episodes"), address(run, neighbour, AGENT_PORT))
    assert not reaches(run, sandbox, address(run, neighbour, AGENT_PORT))
    assert not reaches(run, sandbox, head)

    # Policies add up, so one that lets every pod connect undoes the sandboxes' own.
    selector = {"matchLabels": {"nrl.dev/run": run.name}}
    policy = {"podSelector": selector, "policyTypes": ["Egress"], "egress": [{}]}
    metadata = {"name": "test-open", "namespace": run.namespace}
    addons.apply({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": policy})
    try:
        run.kubectl("delete", "pod", spare, "--wait=false")
        assert "No such sandbox is used" in run.wait_for_condition("IsolationUnenforced")
        assert not reaches(run, sandbox, address(run, neighbour, AGENT_PORT))
        assert not reaches(run, sandbox, head)
    finally:
        run.kubectl("delete", "networkpolicy", "test-open")


def test_without_enforcement_a_run_does_not_start_unless_it_accepts_that(new_sandbox_run):
    with addons.changed_values(networkPolicy={"enabled": False}):
        run = new_sandbox_run("exposed", sandbox={"size": 1}, keepClusterSeconds=300).apply()
        status = run.wait_for_phase("Failed")
        assert re.search(
            "isolation is not enforced.*networkPolicy.enabled.*acceptUnenforcedIsolation", status["message"]
        )
        assert causes(status) == ["BadInput"]
        assert "Loading the model" not in run.full_log()

        run.nrl("resume", run.name, "--set=sandbox.acceptUnenforcedIsolation=true")
        until("the run to go on", lambda: run.status["phase"] != "Failed")
        run.wait_for_training(attempt=2)
        assert "The manifest accepts that" in run.wait_for_condition("IsolationUnenforced")
        assert "The manifest accepts that" in run.nrl("status", run.name)
        run.nrl("delete", run.name)


def test_kueue_and_a_quota_count_the_sandboxes(new_sandbox_run):
    """The run's Ray pods ask for 470m, and its sandboxes for 300m."""
    node = kubectl("get", "nodes", "--output=jsonpath={.items[1].metadata.name}")
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "test-team"}}
    with kueue.installed():
        kueue.create_queue("team", {"cpu": "700m", "memory": "100Gi"})
        flavor = {"spec": {"nodeLabels": {"kubernetes.io/hostname": node}}}
        kubectl("patch", "resourceflavor/team", "--type=merge", f"--patch={json.dumps(flavor)}")
        run = new_sandbox_run("queued", sandbox={"cpu": "100m"}, queue="team").apply()
        run.wait("the queue's refusal", lambda status: "insufficient quota for cpu" in status.get("message", ""))
        until("the preflight's pod to go, and no other to come", lambda: not run.objects("pods"))

        addons.apply(quota | {"spec": {"hard": {"count/pods": 5}}})
        try:
            assert "the run needs 6 count/pods" in run.start_nrl("doctor", "-f", run.file).communicate()[0]
            cpu = {
                "op": "replace",
                "path": "/spec/resourceGroups/0/flavors/0/resources/0/nominalQuota",
                "value": "770m",
            }
            kubectl("patch", "clusterqueue/team", "--type=json", f"--patch={json.dumps([cpu])}")
            run.wait_for_message("exceeded quota: test-team")
        finally:
            kubectl("delete", "resourcequota/test-team")
        run.wait_for_training()
        queue = json.loads(kubectl("get", "clusterqueue/team", "--output=json"))["status"]
        assert queue["admittedWorkloads"] == 1
        assert {"name": "cpu", "total": "770m", "borrowed": "0"} in queue["flavorsUsage"][0]["resources"]
        assert len(run.pods()) == 6
        assert [pod["spec"]["nodeSelector"] for pod in run.pods("sandbox").values()] == [
            flavor["spec"]["nodeLabels"]
        ] * 3
        assert run.objects("rayclusters")[0]["status"]["state"] == "ready"  # Kueue's waitForPodsReady goes by it.
        run.nrl("delete", run.name)
        run.wait_until_pods_are_gone()


def test_a_pool_whose_image_has_no_python_fails_the_run(new_sandbox_run):
    run = new_sandbox_run("pythonless", sandbox={"image": images.controller(tools.kuberay()).reference}).apply()
    status = run.wait_for_phase("Failed")
    assert status["message"].startswith("spec.sandbox.image: a sandbox's image needs python3")
    assert causes(status) == ["BadSetup"]
    run.wait_until_pods_are_gone()
