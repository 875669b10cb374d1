"""Measures how long a warm sandbox takes to be handed over, and to run a trivial command. It needs no cluster."""

import time
from collections.abc import Callable, Iterator

from bench.measurement import Measurement
from nrl_trainer.sandboxes.protocol import Sandbox
from tests.support.sandboxes import bubblewrap_pool, listening_agent

_LEASES = 100


def measure() -> Iterator[Measurement]:
    # With one sandbox, each lease waits for the reset after the last.
    with bubblewrap_pool(size=1) as pool:
        yield from measure_pool("on bubblewrap", pool.acquire)
    with listening_agent() as agent:
        yield from measure_pool("over TCP on loopback", agent.acquire)


def measure_pool(where: str, acquire: Callable[[], Sandbox]) -> Iterator[Measurement]:
    """Measures any pool. Each lease leaves a file and a process, and the time to give it back counts as well."""
    handover_times = []
    command_times = []
    sandbox = acquire()
    for _ in range(_LEASES):
        sandbox.run("echo a > file; sleep 60 &")
        started_at = time.perf_counter()
        sandbox.close()
        sandbox = acquire()
        acquired_at = time.perf_counter()
        result = sandbox.run("test ! -e file")
        command_times.append(1000 * (time.perf_counter() - acquired_at))
        handover_times.append(1000 * (acquired_at - started_at))
        if result.exit_code:
            raise RuntimeError(f"a sandbox {where} was not clean: {result}")
    sandbox.close()
    yield Measurement(f"Giving back a sandbox {where} and getting a clean one", "ms", handover_times, at_most=100)
    yield Measurement(f"A trivial command in a sandbox {where}", "ms", command_times, at_most=20)
