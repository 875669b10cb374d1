"""What the status says of set-up problems, pauses and programs."""

from dataclasses import replace

import pytest

from nrl_api.protocol.events import AttemptSummary
from nrl_api.status import Pause
from nrl_operator.policy.pod_state import ContainerExit
from tests.support.common import PROGRAM, spec
from tests.support.operator.situations import (
    CHECKING,
    CLEAR,
    DELETE,
    ENDED,
    HEAD,
    NEW,
    READY,
    RUNNING,
    SILENT,
    WORKER,
    action_type,
    after,
    at,
    decide_with,
    ended,
    expect,
    preflight_pod_with,
    preflight_result,
    run_up,
    training,
)

NO_RAY = ContainerExit(127, "Error", "starting\n/bin/bash: line 1: ray: command not found\n")
NO_SHM = "Error while creating shared memory segment /dev/shm/nccl-a (size 9)"
PAUSE = Pause(who="Rank 1", where="a.py:3 in f", pid=7)
QUIET = run_up(
    after(replace(NEW, spec=spec(**PROGRAM))), AttemptSummary(message="The program is running", running=True)
)


@pytest.mark.parametrize(
    ("base", "changes", "action", "signature"),
    [
        (READY, {"pods": (replace(HEAD, ready=False, crash=NO_RAY), WORKER)}, DELETE, "Broken Ray install"),
        (CHECKING, preflight_pod_with(1, "Error", "python: No module named nrl_trainer"), CLEAR, "Missing module"),
        (RUNNING, {"job": ENDED, "summary": training(tail=[NO_SHM])}, DELETE, "Small /dev/shm"),
        (RUNNING, ended("Failed", cause="BadSetup", signature="Missing cuDNN"), DELETE, "Missing cuDNN"),
    ],
)
def test_a_known_fault_of_the_set_up_fails_at_once_with_its_remedy(base, changes, action, signature):
    decision = decide_with(base, **changes)
    assert decision.status.phase == "Failed"
    assert action_type(decision) == action
    assert decision.status.attempts[-1].cause == "BadSetup"
    assert decision.status.diagnosis.signature == signature
    assert bool(decision.status.diagnosis.remedy) is True


def test_a_diagnosis_stays_until_the_run_trains_again():
    failed = after(replace(RUNNING, **ended("Failed", cause="OutOfGpuMemory", signature="CUDA out of memory")))
    restarting = after(failed, **SILENT)
    assert restarting.status.diagnosis.signature == "CUDA out of memory"
    assert run_up(restarting).status.diagnosis is None


def test_the_preflights_findings_reach_the_status():
    status = decide_with(
        CHECKING, **preflight_result(cause="BadInput", message="2 problems", problems=["a", "b"])
    ).status
    assert status.problems == ["a", "b"]
    assert status.logs.path.endswith("attempt-1.log") is True
    checked = after(replace(CHECKING, **preflight_result("Succeeded", commit="abc", message="fine")), preflights=())
    assert run_up(checked).status.commit == "abc"


def test_a_paused_run_says_who_waits_and_is_not_timed_out():
    debugged = replace(NEW, spec=spec(debug=True))
    loading = run_up(after(debugged), AttemptSummary(message="Loading", paused=[PAUSE]))
    expect(loading, {"now": at(10**5)}, "Starting", None, "Rank 1 is paused at a.py:3 in f")
    frozen = run_up(after(debugged), training(paused=[PAUSE], silent_seconds=10**5))
    assert frozen.status.phase == "Running"
    assert frozen.status.paused == [PAUSE]
    assert decide_with(frozen, **ended("Succeeded", summary=frozen.summary)).status.paused == []


def test_a_program_runs_without_reporting_anything():
    expect(QUIET, {"now": at(10**5), "save_request": "a"}, "Running", None, "The program is running")
    assert decide_with(QUIET, now=at(10**5)).status.usage.goodput is None


def test_a_program_that_yields_restarts_for_free():
    status = decide_with(QUIET, **ended("Stopped", cause="Yielded")).status
    assert status.phase == "Recovering"
    assert status.attempts[0].cause == "Yielded"
    assert status.retries.application == 0
