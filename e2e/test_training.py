"""Runs that train, on real KubeRay."""

import json
import time

import pytest

from e2e.cluster.shell import kubectl, until
from e2e.runs import (
    OPERATOR_PODS,
    PROJECT,
    TWO_NODES,
    object_names,
    wait_for_operator,
)


def slow_steps_env(seconds):
    return [{"name": "SECONDS_A_STEP", "value": str(seconds)}]


def test_apply_wait_read_the_logs_and_delete(new_run):
    """Two ranks on two nodes, and vLLM on a pod of its own."""
    before = object_names()
    run = new_run("apply", rollout={"engine": "vllm"}, cluster=TWO_NODES).apply()
    run.wait_for_phase("Starting")
    run.kubectl("wait", "--for=condition=Complete", f"rlrun/{run.name}", "--timeout=400s")

    status = run.status
    directory = run.directory
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [4, 2]
    assert [row["logprobGap"] < 1e-4 and row["gradNorm"] > 0 for row in directory.metrics()] == [True] * 4
    heading, row = (line.split() for line in run.kubectl("get", "rlrun", run.name).splitlines())
    assert heading == ["NAME", "PHASE", "STEP", "REWARD", "LOSS", "CHECKPOINT", "AGE"]
    assert row[1:6] == ["Succeeded", "4", *(f"{directory.metrics()[-1][name]:.4g}" for name in ("reward", "loss")), "4"]
    assert "4/4" in run.nrl("list")
    assert "Finished 4 steps" in run.nrl("status", run.name).partition("\nLog\n")[2]
    uid = json.loads(run.nrl("status", run.name, "-o", "json"))["metadata"]["uid"]
    events = json.loads(run.kubectl("get", "events", f"--field-selector=involvedObject.uid={uid}", "--output=json"))
    assert {event["reason"] for event in events["items"]} >= {"Pending", "Starting", "Succeeded"}
    metrics = kubectl("get", "--raw=/api/v1/namespaces/nrl-system/services/nrl-operator:metrics/proxy/metrics")
    assert 'nrl_runs{phase="Succeeded"} 0' not in metrics
    assert 'nrl_phase_transitions_total{phase="Succeeded"}' in metrics

    run.wait_until_pods_are_gone()
    log = run.nrl("logs", run.name)
    assert log == directory.log(1).read_text()
    assert "Step 1/4" in log
    assert "has finished all of its 4 steps" in run.nrl("resume", run.name, code=1)
    assert "exists" in run.nrl("launch", "-f", run.file, code=1)

    run.nrl("delete", run.name)
    until("nothing to be left", lambda: object_names() <= before, 60)
    assert (directory.model / "model.safetensors").exists()
    assert "there is no run" in run.nrl("status", run.name, code=1)


@pytest.mark.slow
def test_megatron_learns_on_two_nodes_while_vllm_generates_ahead(new_run):
    training = {"backend": "megatron", "parallelism": {"pipeline": 2}, "steps": 8, "learningRate": 0.0002}
    run = new_run("megatron", training=training, rollout={"engine": "vllm", "maxStaleness": 1}, cluster=TWO_NODES)
    run.apply().wait_for_phase("Starting")
    until("the preflight pod to go", lambda: len(run.objects("pods")) == 4)
    placed = {(pod["metadata"]["labels"]["nrl.dev/role"], pod["spec"]["nodeName"]) for pod in run.objects("pods")}
    assert sorted(role for role, _ in placed) == ["head", "rollout", "trainer", "trainer"]
    run.wait_for_phase("Succeeded")
    rows = run.directory.metrics()
    assert [row["staleness"] for row in rows] == [0] + [1] * 7
    assert rows[0]["logprobGap"] < 1e-5 < max(row["logprobGap"] for row in rows) < 0.2
    assert "weights go by broadcast" in run.directory.log(1).read_text()
    assert (run.directory.model / "model.safetensors").exists()


@pytest.mark.slow
def test_stop_resume_and_a_killed_operator(new_run):
    run = new_run("stop", env=slow_steps_env(1), training={"steps": 1000}, checkpoints={"everySteps": 500})
    run.nrl("launch", "-f", run.file)
    follower = run.start_nrl("logs", run.name, "-f")
    run.wait_for_step(1)
    directory = run.directory
    for _ in range(3):
        step = len(directory.metrics()) + 1
        until("a step", lambda step=step: len(directory.metrics()) >= step, every=0.05)
        finished_at = time.monotonic()
        run.wait_for_step(step)
        assert time.monotonic() - finished_at < 5

    pods = {pod["metadata"]["uid"] for pod in run.objects("pods")}
    kubectl("delete", "pod", *OPERATOR_PODS, "--force", "--grace-period=0")
    run.wait_for_step(len(directory.metrics()) + 8)
    assert {pod["metadata"]["uid"] for pod in run.objects("pods")} == pods

    run.nrl("stop", run.name)
    status = run.status
    stopped_at = len(directory.metrics())
    assert status["phase"] == "Suspended"
    assert status["progress"]["step"] == stopped_at
    assert run.objects("pods,rayclusters") == []
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [stopped_at]
    assert follower.communicate(timeout=90) == (directory.log(1).read_text(), "")

    def set_steps(steps):
        patch = json.dumps({"spec": {"training": {"steps": steps}}})
        run.kubectl("patch", "rlrun", run.name, "--type=merge", "--patch", patch)

    set_steps(1)
    assert f"Could not resume: spec.training.steps: the run is at step {stopped_at}" in run.nrl(
        "resume", run.name, "--follow", code=1
    )
    run.nrl("stop", run.name)
    steps = stopped_at + 2
    set_steps(steps)
    assert f"step {steps}/{steps}" in run.nrl("resume", run.name, "--follow")
    assert [row["step"] for row in directory.metrics()] == list(range(1, steps + 1))
    assert [attempt["outcome"] for attempt in run.status["attempts"]] == ["Stopped", "Failed", "Succeeded"]
    log = run.nrl("logs", run.name)
    assert log == "".join(directory.log(attempt).read_text() for attempt in (1, 2, 3))
    assert log.count("Step 1/") == 1
    assert log.count(f"Resuming from the checkpoint of step {stopped_at}") == 1


@pytest.mark.slow
def test_a_failing_reward_from_a_mounted_config_map(new_run):
    kubectl("delete", "configmap/test-graders", "secret/test-reason", "--ignore-not-found")
    source = f"from {PROJECT}.graders import broken"
    kubectl("create", "configmap", "test-graders", f"--from-literal=mounted.py={source}")
    kubectl("create", "secret", "generic", "test-reason", "--from-literal=REASON=out of coffee")
    run = new_run(
        "reward",
        rewards=[{"name": "mounted:broken"}],
        mounts=[{"mountPath": "/code", "configMap": {"name": "test-graders"}}],
        env=[{"name": "PYTHONPATH", "value": "/code"}],
        envFrom=[{"secretRef": {"name": "test-reason"}}],
        retries={"application": 1},
    )
    words = "the reward mounted:broken failed on 12 of 12 completions: RuntimeError: the grader is down: *************"
    assert words in run.nrl("launch", "-f", run.file, "--follow", code=1)
    status = run.status
    assert status["phase"] == "Failed"
    assert status["message"] == f"{words} (1 of 1 application retries used)"
    assert [(attempt["cause"], attempt["cluster"]) for attempt in status["attempts"]] == [("Exception", 1)] * 2
    assert status["attempts"][0]["lastLines"][-1] == "RuntimeError: the grader is down: *************"
    run.kubectl("wait", "--for=condition=Failed", f"rlrun/{run.name}", "--timeout=5s")
    run.wait_until_pods_are_gone()
    log = run.nrl("logs", run.name)
    assert 'graders.py", line' in log
    assert "out of coffee" not in log + json.dumps(status)


@pytest.mark.slow
def test_an_operator_that_is_killed_again_and_again_starts_one_job(new_run):
    run = new_run("killed").apply()
    while run.status.get("phase") not in ("Succeeded", "Failed"):
        kubectl("delete", "pod", *OPERATOR_PODS, "--force", "--grace-period=0")
        time.sleep(14)
    assert [attempt["outcome"] for attempt in run.status["attempts"]] == ["Succeeded"]
    assert run.directory.log(1).read_text().count("Step 1/") == 1
    wait_for_operator()
