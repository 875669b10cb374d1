"""Which errors pause, the clock that pauses stop, and the watch beside a real debugpy."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_api.causes import RetryableError
from nrl_api.errors import UserError
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.job_config import JobConfig
from nrl_pod.debugger import hook, markers
from nrl_trainer import debugging
from tests.support.common import spec
from tests.support.dap import Ide

DRIVER = """
import os, sys, time
from pathlib import Path
from nrl_api.protocol.job_config import Assignment
from nrl_api.protocol.channel import Channel
from nrl_trainer.driver.watchdog import Interrupted, Watch

assignment = Assignment.model_validate_json(sys.argv[1])
watch = Watch(assignment, Channel(Path(assignment.channel), 1), lambda _: os._exit(9))
watch.advance("scoring")
try:
    with watch.interruptible():
        breakpoint()
        time.sleep(60)
except Interrupted:
    sys.exit(7 if watch.stopping else 8)
"""


def assignment(folder, **fields):
    folders = dict.fromkeys(("run_directory", "channel", "door"), str(folder))
    return JobConfig(name="run", attempt=1, spec=spec(debug=True), **folders, **fields)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 1000))))
def test_the_clock_counts_exactly_the_time_without_a_pause(stretches):
    clock = debugging.PausableClock()
    with mock.patch.object(debugging, "time") as real:
        real.monotonic.return_value = 0
        for paused, seconds in stretches:
            clock.set_paused(paused)
            real.monotonic.return_value += seconds
        assert clock.now() == sum(seconds for paused, seconds in stretches if not paused)


@pytest.mark.parametrize(("purpose", "pauses"), [("training", True), ("preflight", False), ("rehearsal", False)])
def test_only_training_pauses_and_waits(tmp_path, monkeypatch, purpose, pauses):
    monkeypatch.setenv(hook.FOLDER_VARIABLE, "inherited")
    debugging.configure(assignment(tmp_path, purpose=purpose))
    assert (hook.enabled(), debugging.debug_timeout(5) > 86400, bool(debugging.vllm_options())) == (pauses,) * 3


def test_an_actor_pauses_where_a_fault_began_and_not_at_its_echo(monkeypatch):
    monkeypatch.setenv(hook.FOLDER_VARIABLE, "door")
    monkeypatch.setattr(hook, "post_mortem", (examined := []).append)

    @debugging.with_post_mortem
    class Actor:
        def fail(self, error):
            raise error

    own = KeyError("own")
    cause = ValueError("the reward's")
    wrapped = RetryableError("the reward failed")
    wrapped.__cause__ = cause
    echoes = [RuntimeError("gloo/transport/tcp/pair.cc: closed by peer"), ConnectionAbortedError()]
    for error in [own, wrapped, UserError("a wrong field"), *echoes]:
        with pytest.raises(type(error)):
            Actor().fail(error)
    assert examined == [own, cause]


def test_the_watch_sees_a_stop_while_an_ide_has_suspended_the_driver():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # A socket's path may not be long.
        folder = Path(name)
        channel = Channel(Path(name), 1)
        (folder / "driver.py").write_text(DRIVER)
        command = [sys.executable, folder / "driver.py", assignment(folder).model_dump_json(by_alias=True)]
        driver = subprocess.Popen(command, env=os.environ)
        try:
            while not channel.summary().paused:
                assert driver.poll() is None
                time.sleep(0.05)
            with markers.call(folder, driver.pid, "ide") as connection:
                port = json.loads(connection.makefile().readline())["port"]
            with Ide({"connect": {"host": "127.0.0.1", "port": port}}) as ide:
                ide.stopped()
                time.sleep(1)
                assert [(each.who, each.attached) for each in channel.summary().paused] == [("The driver", True)]
                channel.request_stop()
                assert driver.wait(20) == 7
        finally:
            driver.kill()
