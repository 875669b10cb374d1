"""Pods as the API server shows them."""

import pytest

from nrl_api import names
from nrl_operator.manifests.merge import merge
from nrl_operator.policy.pod_state import ContainerExit, PodState
from tests.support.operator.situations import at

RAY = {"name": "ray", "containerID": "containerd://1", "ready": True, "restartCount": 0, "state": {"running": {}}}
POD = {
    "metadata": {"name": "p", "uid": "u", "labels": {names.ROLE_LABEL: "trainer", names.ATTEMPT_LABEL: "2"}},
    "spec": {"nodeName": "n", "containers": [{"name": "ray", "resources": {"limits": {"nvidia.com/gpu": "8"}}}]},
    "status": {"phase": "Running", "podIP": "10.0.0.2", "containerStatuses": [RAY]},
}
KILLED = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "finishedAt": "2026-01-01T00:00:05Z"}}


def pod(ready=True, grace=None, disruption=None, disrupted="True", **status):
    conditions = [{"type": "PodScheduled", "status": "True"}, {"type": "Ready", "status": str(ready)}]
    if disruption:
        conditions.append({"type": "DisruptionTarget", "status": disrupted, "reason": disruption})
    deletion = {"deletionTimestamp": at(grace or 0).strftime("%FT%TZ"), "deletionGracePeriodSeconds": grace}
    metadata = {} if grace is None else deletion
    return PodState.of(merge(POD, {"metadata": metadata, "status": status | {"conditions": conditions}}))


def test_a_healthy_pod():
    assert pod() == PodState(
        "p", "u", "trainer", "10.0.0.2", scheduled=True, started=True, ready=True, attempt="2", node="n", gpus=8
    )


@pytest.mark.parametrize(
    ("state", "holds"),
    [
        (pod(grace=600), {"gone", "in_grace_period"}),
        (pod(grace=600, disruption="EvictionByEvictionAPI"), {"gone", "in_grace_period"}),
        (pod(grace=600, disruption="PreemptionByScheduler"), {"gone", "in_grace_period"}),
        (pod(grace=600, disruption="DeletionByTaintManager"), {"gone", "in_grace_period"}),
        (pod(grace=0), {"gone"}),
        (pod(False, grace=600, disruption="DeletionByTaintManager"), {"gone", "node_lost", "stuck"}),
        (pod(False, grace=0, disruption="DeletionByPodGC", phase="Failed"), {"gone", "ended", "node_lost"}),
        (pod(False, disruption="TerminationByKubelet", phase="Failed", reason="Terminated"), {"gone", "ended"}),
        (pod(False, grace=600, phase="Succeeded"), {"gone", "ended"}),
        (pod(False), set()),
        (pod(disruption="DeletionByPodGC", disrupted="False"), {"ready"}),
    ],
    ids=[
        *("deleted", "drained", "preempted", "tainted healthy node", "forced", "dead node", "deleted node"),
        *("node shut down", "has left", "node not answering yet", "disruption called off"),
    ],
)
def test_how_a_pod_goes(state, holds):
    facts = {name: getattr(state, name) for name in ("ready", "gone", "in_grace_period", "ended", "node_lost")}
    assert {name for name, true in (facts | {"stuck": state.is_stuck_terminating(at(1))}).items() if true} == holds
    assert state.exit is None


def test_a_pod_is_stuck_terminating_soon_after_its_grace_period():
    assert [pod(grace=600).is_stuck_terminating(at(seconds)) for seconds in (630, 631)] == [False, True]


@pytest.mark.parametrize(
    ("container", "restarts"),
    [
        ({"ready": False, "state": KILLED}, 0),
        ({"ready": False, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": KILLED}, 0),
        ({"restartCount": 1, "lastState": KILLED}, 1),
    ],
)
def test_running_out_of_memory_shows_before_and_after_the_restart(container, restarts):
    state = pod(containerStatuses=[RAY | container])
    assert state.crash == ContainerExit(137, "OOMKilled", "")
    assert state.crashed_at == at(5)
    assert state.restarts == restarts
    assert not state.gone


def test_a_sidecars_restart_is_not_rays():
    state = pod(containerStatuses=[RAY, RAY | {"name": "reporter", "restartCount": 3, "lastState": KILLED}])
    assert state.crash is None
    assert state.restarts == 0


def backing_off(name, message=""):
    end = {"terminated": {"exitCode": 7, "reason": "Error", "message": message}}
    waiting = {"waiting": {"reason": "CrashLoopBackOff"}}
    return RAY | {"name": name, "ready": False, "restartCount": 4, "state": waiting, "lastState": end}


def test_a_reporter_that_keeps_dying_shows_but_one_that_is_back_does_not():
    assert pod(containerStatuses=[RAY, backing_off("reporter")]).reporter_crash == ContainerExit(7, "Error", "")
    assert pod(containerStatuses=[RAY, backing_off("reporter") | {"state": {"running": {}}}]).reporter_crash is None


def test_a_failing_init_container_is_counted_and_quoted():
    state = pod(False, initContainerStatuses=[backing_off("fetch", "cannot reach the license server\n")])
    assert state.init_failures == 5
    assert state.problem == "its container fetch exited with code 7 (Error: cannot reach the license server)"


def test_the_cause_of_rays_death_is_the_process_that_died_and_not_the_noise_after_it():
    output = """ERR scripts.py:1321 -- Some Ray subprocesses exited unexpectedly:
ERR scripts.py:86 -- \x1b[31m\x1b[1mgcs_server\x1b[22m\x1b[39m [exit code=1]
ERR scripts.py:114 -- ----- BEGIN gcs_server.err tail (exit code(s)=1) -----
RuntimeError: Timed out waiting for node info
ERR scripts.py:130 -- ----- END gcs_server.err tail -----
ERR scripts.py:1329 -- Remaining processes will be killed.
I0000 chttp2_transport.cc:1182] Got goaway [2] err=UNAVAILABLE:GOAWAY received
"""
    assert (
        ContainerExit(1, "Error", output).cause
        == "gcs_server [exit code=1]: RuntimeError: Timed out waiting for node info"
    )


def test_a_token_in_a_containers_last_output_is_blanked_out():
    token = "hf_" + "a1B2" * 9
    assert token not in pod(False, initContainerStatuses=[backing_off("fetch", f"401 for {token}")]).problem
