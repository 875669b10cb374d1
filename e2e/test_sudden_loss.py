"""Processes, pods and nodes that vanish without warning."""

import time

import pytest

from e2e.chaos_runs import causes, preferring
from e2e.cluster.faults import kill_node, revive_node
from e2e.cluster.shell import CommandFailed, until
from tests.support.common import flip_a_bit, outcome

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1500)
def test_rollout_pods_come_and_go_within_one_attempt_and_change_no_number(new_chaos_run):
    changes = {"rollout": {"engine": "vllm"}, "training": {"steps": 300}}
    undisturbed = new_chaos_run("calm", cluster={"rollout": {"cpu": "100m"}}, **changes).apply()
    undisturbed.finish()
    run = new_chaos_run("rollouts", cluster={"rollout": {"cpu": "100m", "replicas": 2}}, **changes).apply()
    run.wait_for_training()

    run.destroy(run.pod("rollout"))
    run.wait_for_log("which leaves 1")
    run.wait_for_more_steps()
    run.wait_for_log("has joined, which makes 2", times=2)

    run.orders.give("kill_engine_in_a_sync")
    run.wait_for_log("The sync lost 1 of 2 engines")
    run.wait_for_log("has joined, which makes 2", times=3)

    run.kubectl("scale", "rlrun", run.name, "--replicas=1")
    run.wait_for_log("is leaving, which leaves 1")
    until("the pod to go", lambda: len(run.objects("pods")) == 3, 30)
    assert run.wait_for_more_steps()["rolloutPods"] == 1

    run.orders.give("kill_engine_while_it_generates")
    run.wait_for_message("Waiting for a rollout pod")
    run.kubectl("scale", "rlrun", run.name, "--replicas=2")
    run.wait_for_log("has joined, which makes 2", times=4)
    with pytest.raises(CommandFailed, match="all but replicas can change only while the run is stopped"):
        run.kubectl("patch", "rlrun", run.name, "--type=merge", '--patch={"spec":{"cluster":{"rollout":{"cpu":2}}}}')

    assert causes(run.finish()) == [None]
    assert outcome(run.directory) == outcome(undisturbed.directory)


def test_a_driver_a_trainer_pod_and_a_head_are_replaced_and_the_other_pods_stay(new_chaos_run):
    run = new_chaos_run("lost", cluster={"trainer": {"replicas": 2}}, checkpoints={"everySteps": 1000}).apply()
    run.wait_for_training()
    for _ in range(2):
        run.nrl("checkpoint", run.name)
        run.wait_for_more_steps()
    pods = set(run.pods())
    (damaged, good) = run.directory.checkpoints.complete()
    flip_a_bit(damaged.folder)
    run.orders.give("kill_driver")
    assert run.wait_for_condition("CheckpointDamaged").endswith(f"checksum), and went back to step {good.step}")
    run.wait_for_training(attempt=2)
    assert set(run.pods()) == pods

    for attempt, role in ((3, "trainer"), (4, "head")):
        pods = set(run.pods())
        started = time.monotonic()
        lost = run.pod(role)
        run.destroy(lost)
        run.wait_for_training(attempt)
        print(f"From a lost {role} pod to two new steps: {time.monotonic() - started:.0f} s")
        assert pods - set(run.pods()) == {lost}
    status = run.finish()
    assert causes(status) == ["Crashed", "PodLost", "PodLost", None]
    assert status["retries"]["infrastructure"] == 3
    log = run.nrl("logs", run.name)
    assert log.count("Loading the model") == 4


@pytest.mark.parametrize("role", ["trainer", "head"])
def test_a_dead_node_is_left_long_before_five_minutes(new_chaos_run, role):
    cluster = {"head": preferring("node1"), "trainer": preferring("node1")} | {role: preferring("node2")}
    run = new_chaos_run(f"node-{role}", cluster=cluster).apply()
    run.wait_for_training(steps=7)
    pods = set(run.pods())
    lost = run.pod(role)
    started = time.monotonic()
    kill_node("node2")
    try:
        first = run.wait_for_training(attempt=2)["attempts"][0]
        seconds = time.monotonic() - started
        print(f"From the death of the {role}'s node to two new steps: {seconds:.0f} s")
        assert first["cause"] == "NodeLost"
        assert first["node"] == "node2"
        assert seconds < 240
        assert pods - {pod["metadata"]["name"] for pod in run.objects("pods")} == {lost}
        assert causes(run.finish()) == ["NodeLost", None]
    finally:
        revive_node("node2")


def test_a_new_head_reruns_nothing_without_a_budget(new_chaos_run):
    run = new_chaos_run("no-budget", retries={"infrastructure": 0}).apply()
    run.wait_for_training()
    run.destroy(run.pod("head"))
    status = run.wait_for_phase("Failed")
    assert causes(status) == ["PodLost"]
    assert status["message"] == "The head pod was lost (0 of 0 infrastructure retries used)"
    run.wait_until_pods_are_gone()
    assert run.nrl("logs", run.name).count("Step 1/") == 1


def test_stalls_leave_stacks_and_restart(new_chaos_run):
    run = new_chaos_run("stalled", cluster={"trainer": {"replicas": 2}}, deadlines={"stallSeconds": 15}).apply()
    for attempt, fault in enumerate(("hang_rank", "hang_reward", "freeze_driver"), 1):
        run.wait_for_training(attempt)
        run.orders.give(fault)
    run.wait_for_training(attempt=4)
    status = run.finish()
    assert causes(status) == ["Stalled", "Stalled", "Stalled", None]

    in_rank, in_reward, *_ = status["attempts"]
    assert in_rank["message"].startswith("No progress for 15 s while learning")
    stacks = run.directory.stacks(1).read_text()
    assert [stacks.count(f"==> {who}") for who in ("The driver", "Rank 0", "Rank 1", "An engine")] == [1, 1, 1, 2]
    assert "in waiting_for_nobody" in stacks.partition("==> Rank 1")[2].partition("==>")[0]
    assert "in hang_reward" in run.directory.stacks(2).read_text()
    assert status["attempts"][2]["resumedFrom"] == in_reward["step"]
