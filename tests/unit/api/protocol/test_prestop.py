"""With real processes, since the locks are the kernel's."""

import subprocess
import sys
import time

import pytest

from nrl_api.protocol.prestop import PreStopLock

HOLDER = """
import pathlib, sys
from nrl_api.protocol.prestop import Door
door = Door(pathlib.Path(sys.argv[1]))
door.hold()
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


def hold(start, door):
    holder = start("python", "-u", "-c", HOLDER, door.folder)
    holder.stdout.readline()
    return holder


def knock(start, door):
    hook = start(*door.hook())
    deadline = time.monotonic() + 30
    while not door.termination_requested:
        assert hook.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return hook


def test_a_pod_that_the_run_does_not_need_goes_at_once(tmp_path, start):
    door = PreStopLock(tmp_path)
    assert start(*door.hook()).wait(30) == 0
    assert (door.held, door.termination_requested) == (False, False)


def test_the_hook_knocks_and_waits_for_the_last_holder_however_that_ends(tmp_path, start):
    door = PreStopLock(tmp_path)
    first = hold(start, door)
    second = hold(start, door)
    assert (door.held, door.termination_requested) == (True, False)
    hook = knock(start, door)
    first.stdin.write(b"\n")
    first.stdin.flush()
    assert first.wait(30) == 0
    with pytest.raises(subprocess.TimeoutExpired):
        hook.wait(0.3)
    second.kill()
    assert hook.wait(30) == 0
    assert (door.held, door.termination_requested) == (False, False)


def test_a_hook_that_was_killed_leaves_no_knock_for_the_next_attempt(tmp_path, start):
    door = PreStopLock(tmp_path)
    hold(start, door)
    hook = knock(start, door)
    hook.kill()
    hook.wait()
    assert (door.held, door.termination_requested) == (True, False)
