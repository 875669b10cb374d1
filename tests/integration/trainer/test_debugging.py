"""Which errors pause, the clock that pauses stop, and the watchdog beside a real debugpy."""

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
from nrl_api.protocol.job_config import JobConfig
from nrl_api.protocol.channel import Channel
from nrl_trainer.driver.watchdog import Interrupted, Watchdog

job_config = JobConfig.model_validate_json(sys.argv[1])
watchdog = Watchdog(job_config, Channel(Path(job_config.channel), 1), lambda _: os._exit(9))
watchdog.advance("scoring")
try:
    with watchdog.interruptible():
        breakpoint()
        time.sleep(60)
except Interrupted:
    sys.exit(7 if watchdog.stopping else 8)
"""


def job_config(folder, **fields):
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
    debugging.configure(job_config(tmp_path, purpose=purpose))
    assert hook.enabled() == pauses
    assert (debugging.debug_timeout(5) > 86400) == pauses
    assert bool(debugging.vllm_options()) == pauses


def test_an_actor_pauses_where_a_fault_began_and_not_at_its_secondary_errors(monkeypatch):
    monkeypatch.setenv(hook.FOLDER_VARIABLE, "door")
    paused_at = []
    monkeypatch.setattr(hook, "post_mortem", paused_at.append)

    @debugging.with_post_mortem
    class Actor:
        def fail(self, error):
            raise error

    original = KeyError("own")
    cause = ValueError("the reward's")
    wrapped = RetryableError("the reward failed")
    wrapped.__cause__ = cause
    secondary_errors = [RuntimeError("gloo/transport/tcp/pair.cc: closed by peer"), ConnectionAbortedError()]
    for error in [original, wrapped, UserError("a wrong field"), *secondary_errors]:
        with pytest.raises(type(error)):
            Actor().fail(error)
    assert paused_at == [original, cause]


def test_the_watchdog_sees_a_stop_while_an_ide_has_suspended_the_driver():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # A socket's path may not be long.
        folder = Path(name)
        channel = Channel(Path(name), 1)
        (folder / "driver.py").write_text(DRIVER)
        command = [sys.executable, folder / "driver.py", job_config(folder).model_dump_json(by_alias=True)]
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
                assert [(pause.who, pause.attached) for pause in channel.summary().paused] == [("The driver", True)]
                channel.request_stop()
                assert driver.wait(20) == 7
        finally:
            driver.kill()
