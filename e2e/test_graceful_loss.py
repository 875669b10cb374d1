"""Pods that are told to leave. No step is repeated and no retry is spent."""

import time

import pytest

from e2e.chaos_runs import causes, preferring
from e2e.cluster.faults import begin_to_reclaim, remove_node, revive_node
from e2e.cluster.shell import kubectl, until
from e2e.runs import OPERATOR_DEPLOYMENT, OPERATOR_PODS

NO_RETRIES = {"infrastructure": 0, "application": 0}
RARELY = {"everySteps": 1000}


@pytest.mark.slow
def test_an_eviction_is_free_and_a_crash_goes_back_to_the_last_checkpoint(new_chaos_run):
    run = new_chaos_run("evicted", checkpoints=RARELY, retries={"infrastructure": 1}).apply()
    run.wait_for_training()
    head = run.pod("head")
    run.evict(run.pod("trainer"))
    run.wait_for_phase("Recovering")
    run.wait_for_training(attempt=2)
    assert run.repeated_steps() == []

    assert "Saved step " in run.nrl("checkpoint", run.name)
    saved_step = run.status["checkpoints"][0]["step"]
    pods = set(run.pods())
    run.wait_for_more_steps()
    run.orders.give("kill_rank")
    run.wait_for_training(attempt=3)
    assert set(run.pods()) == pods
    assert head in pods

    status = run.finish()
    assert causes(status) == ["Preempted", "Crashed", None]
    assert "EvictionByEvictionAPI" in status["attempts"][0]["message"]
    assert status["retries"] == {"infrastructure": 1, "application": 0}
    assert run.repeated_steps()[0] == saved_step + 1
    usage = status["usage"]
    trained_seconds = sum(row["stepSeconds"] for row in run.directory.metrics())
    assert usage["goodput"] == pytest.approx(trained_seconds / usage["heldSeconds"], abs=0.02)
    assert "1 of 1 infrastructure" in run.nrl("status", run.name)
    assert run.nrl("logs", run.name) == run.full_log()


@pytest.mark.slow
def test_a_drain_waits_for_a_save_of_45_seconds(new_chaos_run):
    cluster = {"head": preferring("node2"), "trainer": preferring("node2") | {"replicas": 2}}
    run = new_chaos_run("drained", cluster=cluster, checkpoints=RARELY | {"gracePeriodSeconds": 80}, retries=NO_RETRIES)
    run.apply().wait_for_training()
    assert {pod["spec"]["nodeName"] for pod in run.pods().values()} == {"node2"}
    run.orders.give("slow_disk")
    until("the disk to be slow", lambda: run.orders.carried_out)

    # Training goes on through a save.
    request = run.start_nrl("checkpoint", run.name)
    before = run.status["progress"]["step"]
    assert "raise spec.checkpoints.gracePeriodSeconds from 80" in run.wait_for_condition("GracePeriodShort")
    assert "Saved step" in request.communicate(timeout=30)[0]
    assert run.status["progress"]["step"] > before + 15

    started = time.monotonic()
    try:
        kubectl("drain", "node2", "--delete-emptydir-data", "--timeout=200s")
        assert 45 < time.monotonic() - started < 80
        run.wait_for_training(attempt=2)
    finally:
        kubectl("uncordon", "node2")
    assert causes(run.finish()) == ["Preempted", None]
    assert run.repeated_steps() == []


@pytest.mark.slow
def test_the_save_needs_no_operator_and_waits_for_no_generation(new_chaos_run):
    run = new_chaos_run("alone", checkpoints=RARELY, retries=NO_RETRIES).apply()
    run.wait_for_training()

    def stick_in_generation():
        run.orders.give("endless_generation")
        until("the order", lambda: run.orders.carried_out)
        time.sleep(5)
        return len(run.directory.metrics())

    step = stick_in_generation()
    kubectl("scale", *OPERATOR_DEPLOYMENT, "--replicas=0")
    try:
        kubectl("wait", "pod", *OPERATOR_PODS, "--for=delete")
        run.kubectl("delete", "pod", run.pod("trainer"), "--timeout=30s")
        assert [checkpoint.step for checkpoint in run.directory.checkpoints.complete()] == [step]
    finally:
        kubectl("scale", *OPERATOR_DEPLOYMENT, "--replicas=1")
    run.wait_for_training(attempt=2)

    step = stick_in_generation()
    started = time.monotonic()
    run.nrl("stop", run.name)
    assert run.status["checkpoints"][0]["step"] == step
    assert time.monotonic() - started < 40
    run.nrl("resume", run.name)
    run.wait_for_training(attempt=3)

    # As a queue does when it preempts.
    run.kubectl("delete", "pods", f"--selector=nrl.dev/run={run.name}", "--wait=false")
    run.wait_for_training(attempt=4)
    assert causes(run.finish()) == ["Preempted", None, "Preempted", None]
    assert run.repeated_steps() == []


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_node_that_karpenter_reclaims_costs_no_step_and_no_retry(new_chaos_run):
    cluster = {"head": preferring("node2"), "trainer": preferring("node2")}
    run = new_chaos_run(
        "reclaimed", cluster=cluster, checkpoints=RARELY, retries=NO_RETRIES, training={"steps": 400}
    ).apply()
    run.wait_for_training()
    assert {pod["spec"]["nodeName"] for pod in run.pods().values()} == {"node2"}
    begin_to_reclaim("node2")
    try:
        time.sleep(120)
        remove_node("node2")
        run.wait_for_training(attempt=2)
        status = run.finish()
    finally:
        revive_node("node2")
    assert causes(status) == ["Preempted", None]
    assert "karpenter.sh/disrupted" in status["attempts"][0]["message"]
    assert run.repeated_steps() == []
