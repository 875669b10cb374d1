"""Real sandboxes for tests. A test module gets the fixtures by importing them."""

import functools
import subprocess
import textwrap
import time
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import pytest

from e2e.cluster import tools
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_trainer.sandboxes import bubblewrap_command, client
from nrl_trainer.sandboxes.bubblewrap import BubblewrapPool


@functools.cache
def install_bubblewrap():
    tools.from_apt({"bubblewrap": "bwrap"})


def bubblewrap_pool(**fields):
    """Returns a pool with these fields of `spec.sandbox`, as a manifest names them. It is a context manager."""
    install_bubblewrap()
    return BubblewrapPool(SandboxPoolSpec.model_validate(fields))


@pytest.fixture(scope="module")
def sandbox_pool():
    with bubblewrap_pool(size=4) as pool:
        yield pool


@pytest.fixture
def sandbox(sandbox_pool):
    with sandbox_pool.acquire() as leased:
        yield leased


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def run_python(sandbox, source, **options):
    return sandbox.run(["python3", "-c", textwrap.dedent(source)], **options)


class ListeningAgent(NamedTuple):
    process: subprocess.Popen
    port: int
    settings: SandboxPoolSpec

    def acquire(self):
        return client.connect("127.0.0.1", self.port, self.settings)

    @property
    def pid(self):
        """The agent's number outside its sandbox."""
        return psutil.Process(self.process.pid).children()[0].pid


@contextmanager
def listening_agent(**fields):
    """Runs an agent as in a pod, on a TCP port. Its bubblewrap shares this machine's network, to be reachable."""
    install_bubblewrap()
    settings = SandboxPoolSpec.model_validate(fields | {"allowEgress": True})
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with bubblewrap_command.start_agent(settings, ["--host=127.0.0.1", "--port=0"], **streams) as process:
        try:
            line = process.stdout.readline().decode()
            assert line.startswith("Listening on port"), line + process.stdout.read().decode()
            yield ListeningAgent(process, int(line.split()[-1]), settings)
        finally:
            process.kill()
