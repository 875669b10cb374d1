"""With real processes, since the locks are the kernel's."""

import subprocess
import sys
import time

import pytest

from nrl_api.protocol.prestop import PreStopLock

HOLDER = """
import pathlib, sys
from nrl_api.protocol.prestop import PreStopLock
prestop_lock = PreStopLock(pathlib.Path(sys.argv[1]))
prestop_lock.hold()
input("holding\\n")
"""


@pytest.fixture
def start():
    started = []

    def run(_python, *arguments):
        started.append(subprocess.Popen([sys.executable, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


def hold(start, prestop_lock):
    holder = start("python", "-u", "-c", HOLDER, prestop_lock.folder)
    holder.stdout.readline()
    return holder


def request_termination(start, prestop_lock):
    hook = start(*prestop_lock.hook())
    deadline = time.monotonic() + 30
    while not prestop_lock.termination_requested:
        assert hook.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return hook


def test_a_pod_that_the_run_does_not_need_goes_at_once(tmp_path, start):
    prestop_lock = PreStopLock(tmp_path)
    assert start(*prestop_lock.hook()).wait(30) == 0
    assert prestop_lock.held is False
    assert prestop_lock.termination_requested is False


def test_the_hook_requests_termination_and_waits_for_the_last_holder_however_that_ends(tmp_path, start):
    prestop_lock = PreStopLock(tmp_path)
    first = hold(start, prestop_lock)
    second = hold(start, prestop_lock)
    assert prestop_lock.held is True
    assert prestop_lock.termination_requested is False
    hook = request_termination(start, prestop_lock)
    first.stdin.write(b"\n")
    first.stdin.flush()
    assert first.wait(30) == 0
    with pytest.raises(subprocess.TimeoutExpired):
        hook.wait(0.3)
    second.kill()
    assert hook.wait(30) == 0
    assert prestop_lock.held is False
    assert prestop_lock.termination_requested is False


def test_a_hook_that_was_killed_leaves_no_request_for_the_next_attempt(tmp_path, start):
    prestop_lock = PreStopLock(tmp_path)
    hold(start, prestop_lock)
    hook = request_termination(start, prestop_lock)
    hook.kill()
    hook.wait()
    assert prestop_lock.held is True
    assert prestop_lock.termination_requested is False
