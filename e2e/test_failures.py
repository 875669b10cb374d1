"""Failures within a run: their causes, the budgets, and the deadlines."""

import time
from datetime import datetime

import pytest

from e2e.chaos_runs import causes
from e2e.cluster.shell import until
from e2e.runs import PROJECT, operator_image
from nrl_operator.manifests.containers import CONTAINER_SECURITY
from tests.support.common import AS_PROGRAM

pytestmark = pytest.mark.slow


def test_each_passing_failure_gets_its_cause_and_a_broken_gpu_is_left(new_chaos_run):
    faults = {
        "fill_host_memory": "OutOfHostMemory",
        "fill_gpu_memory": "OutOfGpuMemory",
        "poison_weights": "NonFiniteLoss",
        "break_gpu": "GpuFault",
    }
    run = new_chaos_run(
        "causes", cluster={"trainer": {"memory": "3Gi"}}, retries={"application": 2, "backoffSeconds": 0}
    )
    run.apply()
    for attempt, fault in enumerate(faults, 1):
        run.wait_for_training(attempt)
        broken = run.pods()[run.pod("trainer")]["spec"]["nodeName"]
        run.orders.give(fault)
    assert run.wait_for_training(attempt=5)["avoidedNodes"] == [broken]
    assert run.pods()[run.pod("trainer")]["spec"]["nodeName"] != broken
    status = run.finish()
    assert causes(status) == [*faults.values(), None]
    assert status["retries"] == {"infrastructure": 1, "application": 2}  # The run has mended the GPU's memory.
    assert [adjustment["field"] for adjustment in status["memoryAdjustments"]] == ["training.maxTokensPerDevice"]
    assert [attempt["cluster"] for attempt in status["attempts"]] == [1, 1, 1, 1, 5]


def test_a_failure_that_repeats_backs_off_loses_no_step_and_ends_the_run(new_chaos_run):
    run = new_chaos_run("repeats", checkpoints={"everySteps": 1000}, retries={"backoffSeconds": 20}).apply()
    run.wait_for_training()
    run.orders.give("break_reward", "always")
    status = run.wait_for_phase("Failed")
    assert causes(status) == ["Exception"] * 3
    assert status["message"].endswith("RuntimeError: the grader is down (2 of 2 application retries used)")
    ends = [datetime.fromisoformat(attempt["endedAt"]) for attempt in status["attempts"]]
    starts = [datetime.fromisoformat(attempt["startedAt"]) for attempt in status["attempts"]]
    assert (starts[1] - ends[0]).seconds < 10 < 20 <= (starts[2] - ends[1]).seconds
    assert status["checkpoints"][0]["step"] == len(run.directory.metrics())
    assert "in break_reward" in run.nrl("status", run.name).partition("The exception of attempt 3")[2]
    run.wait_until_pods_are_gone()

    steps = status["checkpoints"][0]["step"] + 1
    mended = f'--set=rewards=[{{name: "{PROJECT}.graders:vowels"}}]'
    run.nrl("resume", run.name, mended, f"--set=training.steps={steps}", "--follow")
    assert [row["step"] for row in run.directory.metrics()] == list(range(1, steps + 1))
    assert causes(run.status) == [*["Exception"] * 3, None]
    assert not any(run.status.get("retries", {}).values())


def test_bad_data_is_not_tried_again_and_the_run_goes_after_its_ttl(new_chaos_run):
    run = new_chaos_run(
        "bad-data", data={"train": {"columns": {"prompt": "absent"}}}, ttlSecondsAfterFinished=15
    ).apply()
    status = run.wait_for_phase("Failed")
    assert causes(status) == ["BadInput"]
    assert "absent" in status["message"]
    log = run.directory.log(1)
    until("the run to go", lambda: not run.kubectl("get", "rlrun", run.name, "--ignore-not-found"), 60)
    assert "absent" in log.read_text()


def test_a_run_that_waits_for_nodes_outlasts_its_start_deadline_and_stops_at_once(new_chaos_run):
    program = AS_PROGRAM | {"entrypoint": ["true"]}
    run = new_chaos_run("waits", cluster={"rollout": {"cpu": 999}}, deadlines={"startSeconds": 20}, **program).apply()
    run.wait_for_message("Insufficient cpu")
    time.sleep(30)
    assert run.status["phase"] == "Pending"
    run.nrl("stop", run.name)
    until("the pods to go", lambda: not run.objects("pods"), 40)


def test_a_failing_init_container_is_quoted_in_the_status_and_by_logs(new_chaos_run):
    command = ["sh", "-c", "echo 'cannot reach the license server' >&2; exit 7"]
    fetch = {"name": "fetch", "image": operator_image(), "command": command, "securityContext": CONTAINER_SECURITY}
    cluster = {"head": {"podTemplate": {"spec": {"initContainers": [fetch]}}}}
    program = AS_PROGRAM | {"entrypoint": ["true"]}
    run = new_chaos_run("init", cluster=cluster, deadlines={"startSeconds": 40}, **program).apply()
    status = run.wait_for_phase("Failed")
    assert causes(status) == ["StartTimeout"]
    assert "cannot reach the license server" in status["message"]
    # The trainer's pod is still in KubeRay's init container, and must not sit out its grace period of ten minutes.
    until("the pods to go", lambda: not run.objects("pods"), 40)
    assert "cannot reach the license server" in run.nrl("logs", run.name, code=1)


def test_a_run_saves_at_its_deadline(new_chaos_run):
    run = new_chaos_run("deadline", checkpoints={"everySteps": 1000}, deadlines={"runSeconds": 120}).apply()
    status = run.wait_for_phase("Failed")
    assert causes(status) == ["DeadlineExceeded"]
    assert 120 <= status["usage"]["activeSeconds"] < 150
    assert status["checkpoints"][0]["step"] == len(run.directory.metrics()) > 0
    run.wait_until_pods_are_gone()
