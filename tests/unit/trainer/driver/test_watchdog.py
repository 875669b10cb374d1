"""The thread that notices stops and stalls, with a stand-in for the worker pods."""

import signal
import subprocess
import sys
import time
from queue import Queue
from unittest import mock

import pytest

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.job_config import JobConfig
from nrl_api.protocol.prestop import PreStopLock
from nrl_api.spec.recovery import Deadlines
from nrl_pod.debugger import hook
from nrl_trainer.driver import watchdog as watchdog_module
from nrl_trainer.driver.watchdog import Interrupted, Watchdog
from tests.support.common import spec

debugged = pytest.mark.parametrize("watchdog", [True], indirect=True)


def paused_rank(number):
    return "10.0.0.1", {"who": f"Rank {number}", "where": "fsdp.py:1 in step", "pid": number}


@pytest.fixture
def watchdog(request, tmp_path, monkeypatch):
    for variable in (hook.FOLDER_VARIABLE, "PYTHONBREAKPOINT"):  # So that they are put back.
        monkeypatch.setenv(variable, "")
    monkeypatch.setattr(sys, "breakpointhook", sys.breakpointhook)
    quick = spec(debug=getattr(request, "param", False)).model_copy(
        update={"deadlines": Deadlines.model_construct(stall_seconds=1)}
    )
    folders = dict.fromkeys(("run_directory", "channel", "door"), str(tmp_path))
    results = Queue()
    handler = signal.getsignal(signal.SIGUSR1)
    made = Watchdog(JobConfig(name="run", attempt=1, spec=quick, **folders), Channel(tmp_path, 1), results.put)
    made.results = results
    made.pods = mock.Mock(**{"poll_termination.return_value": False, "stacks.return_value": "ranks"})
    made.pods.pauses.return_value = []
    with made.monitoring(made.pods, explain=lambda result: result):
        yield made
    signal.signal(signal.SIGUSR1, handler)


def stubborn_reward():
    for _ in range(3):
        try:
            time.sleep(5)
        except Exception:  # noqa: BLE001
            continue


def test_a_stop_before_training_ends_the_process_at_once(watchdog, tmp_path):
    Channel(tmp_path, 1).request_stop()
    assert watchdog.results.get(timeout=5).outcome == "Stopped"


def test_the_hook_interrupts_a_reward_even_while_ray_does_not_answer(watchdog, tmp_path):
    watchdog.pods.poll_termination.side_effect = ConnectionError
    watchdog.advance("scoring")
    time.sleep(0.3)
    with subprocess.Popen(PreStopLock(tmp_path).hook()) as leaving:
        with pytest.raises(Interrupted), watchdog.interruptible():
            stubborn_reward()
        assert (watchdog.stopping, leaving.poll(), watchdog.pods.poll_termination.called) == (True, None, True)
        leaving.kill()


def test_progress_is_no_stall_and_a_loop_that_gives_way_may_still_save(watchdog, tmp_path):
    for _ in range(15):
        watchdog.advance("scoring")
        time.sleep(0.1)
    watchdog.check()
    with pytest.raises(Interrupted), watchdog.interruptible():
        stubborn_reward()
    assert (watchdog.stall.cause, watchdog.results.empty()) == ("Stalled", True)
    stacks = (tmp_path / "logs/attempt-1-stacks.txt").read_text()
    assert "in stubborn_reward" in stacks
    assert stacks.endswith("ranks") is True


def test_a_loop_that_does_not_give_way_is_ended(watchdog):
    watchdog.advance("learning")
    assert watchdog.results.get(timeout=15).message.startswith("No progress for 1 s while learning")


@debugged
def test_pauses_are_told_once_and_hold_off_a_stall_only_while_they_last(watchdog, tmp_path, capfd):
    watchdog.pods.pauses.return_value = [paused_rank(number) for number in range(20, 0, -1)]
    watchdog.advance("learning")
    time.sleep(2)
    watchdog.check()
    told = Channel(tmp_path, 1).summary().paused
    assert [(pause.pid, pause.address) for pause in told] == [(number, "10.0.0.1") for number in range(1, 17)]
    assert (tmp_path / "events-1.jsonl").read_text().count("\n") == 1
    assert watchdog.pods.release_pauses.called is False
    assert "Timeout" not in capfd.readouterr().err
    watchdog.pods.pauses.return_value = []
    with pytest.raises(Interrupted), watchdog.interruptible():
        stubborn_reward()
    assert (watchdog.stall.cause, Channel(tmp_path, 1).summary().paused) == ("Stalled", [])


@debugged
def test_a_stop_releases_pauses_and_does_not_wait_long_for_one_that_stays(watchdog, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog_module, "_RELEASE_SECONDS", 0.5)
    watchdog.pods.pauses.return_value = [paused_rank(1)]
    watchdog.advance("learning")
    Channel(tmp_path, 1).request_stop()
    result = watchdog.results.get(timeout=5)
    assert result.outcome == "Stopped"
    assert "Rank 1" in result.message
    assert watchdog.pods.release_pauses.called is True
