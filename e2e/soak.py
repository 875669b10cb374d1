"""`make soak`: seeded random faults at one run, which must end exactly as an undisturbed one does."""

import os
import random
import time
from collections import Counter

import pytest

from e2e.cluster.faults import kill_node, paused_api_server, revive_node
from e2e.cluster.shell import kubectl, until
from e2e.runs import OPERATOR_PODS, object_names
from tests.support.common import outcome

SEED = int(os.environ.get("SOAK_SEED", 0))
FAULT_COUNT = int(os.environ.get("SOAK_FAULTS", 20))
STEP_COUNT = 30 * FAULT_COUNT
SECONDS_TO_FINISH = 3 * STEP_COUNT
ROLES = ("head", "trainer", "rollout")


def _random_pod(run, rng, role):
    return rng.choice(sorted(until(f"a {role} pod", lambda: run.pods(role), 400)))


def _reboot_node(run, rng):
    node = rng.choice(["node1", "node2"])
    kill_node(node)
    time.sleep(rng.choice([5, 75]))  # A reboot, or long enough for the node to be given up.
    revive_node(node)


def _drain_node(run, rng):
    node = rng.choice(["node1", "node2"])
    try:
        kubectl("drain", node, "--delete-emptydir-data", "--timeout=300s")
    finally:
        kubectl("uncordon", node)


def _pause_api_server(run, rng):
    with paused_api_server():
        time.sleep(rng.uniform(10, 40))


def _stop_and_resume(run, rng):
    run.nrl("stop", run.name)
    run.nrl("resume", run.name)


def _order(fault):
    def give(run, rng):
        run.orders.give(fault)
        until(fault, lambda: run.orders.carried_out, 600)

    return give


FAULTS = {
    **{f"evict a {role} pod": lambda run, rng, role=role: run.evict(_random_pod(run, rng, role)) for role in ROLES},
    **{f"destroy a {role} pod": lambda run, rng, role=role: run.destroy(_random_pod(run, rng, role)) for role in ROLES},
    **{fault: _order(fault) for fault in ("kill_driver", "kill_rank", "kill_engine_in_a_sync")},
    "kill a node": _reboot_node,
    "drain a node": _drain_node,
    "kill the operator": lambda *_: kubectl("delete", "pod", *OPERATOR_PODS, "--force", "--grace-period=0"),
    "pause the API server": _pause_api_server,
    "scale": lambda run, _: run.kubectl("scale", "rlrun", run.name, f"--replicas={1 + len(run.pods('rollout')) % 2}"),
    "stop and resume": _stop_and_resume,
}


@pytest.mark.timeout(0)
def test_soak(new_chaos_run):
    rng = random.Random(SEED)
    before = object_names()
    changes = {
        "training": {"steps": STEP_COUNT},
        "checkpoints": {"everySteps": 3},
        "cluster": {"trainer": {"replicas": 2}, "rollout": {"cpu": "100m", "replicas": 2}},
        "retries": {"infrastructure": 2 * FAULT_COUNT, "application": 0, "backoffSeconds": 2},
    }
    run = new_chaos_run("soak", **changes).apply()
    started = time.monotonic()
    causes_by_attempt = {}
    run.wait_for_training()
    # Each kind once, and then any.
    names = [*FAULTS, *rng.choices(list(FAULTS), k=FAULT_COUNT)][:FAULT_COUNT]
    rng.shuffle(names)
    for number, name in enumerate(names, 1):
        status = run.status
        causes_by_attempt |= {attempt["number"]: attempt.get("cause") for attempt in status["attempts"]}
        assert not {"Succeeded", "Failed"} & {status["phase"]}, status["message"]
        print(f"{time.monotonic() - started:5.0f} s: fault {number}, {name}; {status['message'][:70]}", flush=True)
        FAULTS[name](run, rng)
        time.sleep(rng.uniform(3, 12))
        if rng.random() < 0.7:  # The other faults strike while the run is still recovering.
            steps = len(run.directory.metrics())
            run.wait("new steps", lambda status, steps=steps: status["progress"]["step"] > steps + 1, 600)
    run.orders.hurry()
    run.wait("the end", lambda status: status["phase"] == "Succeeded", SECONDS_TO_FINISH)
    status = run.finish()
    directory = run.directory
    causes_by_attempt |= {attempt["number"]: attempt.get("cause") for attempt in status["attempts"]}
    cause_counts = dict(Counter(causes_by_attempt.values()))
    print(f"{FAULT_COUNT} faults, {len(causes_by_attempt)} attempts: {cause_counts}; {status['usage']}")
    print(f"{len(run.repeated_steps())} of {status['progress']['step']} steps were taken more than once")

    undisturbed = new_chaos_run("soak-calm", **changes).apply()
    undisturbed.orders.hurry()
    undisturbed.wait("the end", lambda status: status.get("phase") == "Succeeded", SECONDS_TO_FINISH)
    assert outcome(directory) == outcome(undisturbed.directory)
    assert [path.name for path in directory.path.rglob("*") if path.suffix in (".partial", ".draft")] == []
    for finished_run in (run, undisturbed):
        finished_run.nrl("delete", finished_run.name)
    until("nothing to be left", lambda: object_names() <= before, 120)
