"""`make soak`: seeded random faults at one run, which must end exactly as an undisturbed one does."""

import os
import random
import time
from collections import Counter

import pytest

from e2e.cluster.faults import kill_node, paused_api_server, revive_node
from e2e.cluster.shell import kubectl, until
from e2e.runs import OPERATOR, everything
from tests.support.common import outcome

SEED = int(os.environ.get("SOAK_SEED", 0))
COUNT = int(os.environ.get("SOAK_FAULTS", 20))
ROLES = ("head", "trainer", "rollout")


def _pod(run, chance, role):
    return chance.choice(sorted(until(f"a {role} pod", lambda: run.pods(role), 400)))


def _node(run, chance):
    kill_node(node := chance.choice(["node1", "node2"]))
    time.sleep(chance.choice([5, 75]))  # A reboot, or long enough for the node to be given up.
    revive_node(node)


def _drain(run, chance):
    node = chance.choice(["node1", "node2"])
    try:
        kubectl("drain", node, "--delete-emptydir-data", "--timeout=300s")
    finally:
        kubectl("uncordon", node)


def _api_server(run, chance):
    with paused_api_server():
        time.sleep(chance.uniform(10, 40))


def _stop_and_resume(run, chance):
    run.nrl("stop", run.name)
    run.nrl("resume", run.name)


def _order(fault):
    def give(run, chance):
        run.orders.give(fault)
        until(fault, lambda: run.orders.carried_out, 600)

    return give


FAULTS = {
    **{f"evict a {r} pod": lambda run, chance, role=r: run.evict(_pod(run, chance, role)) for r in ROLES},
    **{f"destroy a {r} pod": lambda run, chance, role=r: run.destroy(_pod(run, chance, role)) for r in ROLES},
    **{fault: _order(fault) for fault in ("kill_driver", "kill_rank", "kill_engine_in_a_sync")},
    "kill a node": _node,
    "drain a node": _drain,
    "kill the operator": lambda *_: kubectl("delete", "pod", *OPERATOR, "--force", "--grace-period=0"),
    "pause the API server": _api_server,
    "scale": lambda run, _: run.kubectl("scale", "rlrun", run.name, f"--replicas={1 + len(run.pods('rollout')) % 2}"),
    "stop and resume": _stop_and_resume,
}


@pytest.mark.timeout(0)
def test_soak(victim):
    chance = random.Random(SEED)
    before = everything()
    changes = {
        "training": {"steps": 30 * COUNT},
        "checkpoints": {"everySteps": 3},
        "cluster": {"trainer": {"replicas": 2}, "rollout": {"cpu": "100m", "replicas": 2}},
        "retries": {"infrastructure": 2 * COUNT, "application": 0, "backoffSeconds": 2},
    }
    run = victim("soak", **changes).apply()
    started = time.monotonic()
    ended = {}
    run.wait_for_training()
    # Each kind once, and then any.
    names = [*FAULTS, *chance.choices(list(FAULTS), k=COUNT)][:COUNT]
    chance.shuffle(names)
    for number, name in enumerate(names, 1):
        status = run.status
        ended |= {attempt["number"]: attempt.get("cause") for attempt in status["attempts"]}
        assert not {"Succeeded", "Failed"} & {status["phase"]}, status["message"]
        print(f"{time.monotonic() - started:5.0f} s: fault {number}, {name}; {status['message'][:70]}", flush=True)
        FAULTS[name](run, chance)
        time.sleep(chance.uniform(3, 12))
        if chance.random() < 0.7:  # The other faults strike while the run is still recovering.
            steps = len(run.directory.metrics())
            run.wait("new steps", lambda status, steps=steps: status["progress"]["step"] > steps + 1, 600)
    run.orders.hurry()
    run.wait("the end", lambda status: status["phase"] == "Succeeded", 1800)
    status = run.finish()
    directory = run.directory
    ended |= {attempt["number"]: attempt.get("cause") for attempt in status["attempts"]}
    print(f"{COUNT} faults, {len(ended)} attempts: {dict(Counter(ended.values()))}; {status['usage']}")
    print(f"{len(run.repeated_steps())} of {status['progress']['step']} steps were taken more than once")

    calm = victim("soak-calm", **changes).apply()
    calm.orders.hurry()
    calm.wait("the end", lambda status: status.get("phase") == "Succeeded", 1800)
    assert outcome(directory) == outcome(calm.directory)
    assert [path.name for path in directory.path.rglob("*.partial")] == []
    for each in (run, calm):
        each.nrl("delete", each.name)
    until("nothing to be left", lambda: everything() <= before, 120)
