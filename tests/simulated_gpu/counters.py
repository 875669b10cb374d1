"""What a GPU would have been asked to do, by all threads of this process. Budgets are written in these counts."""

import ctypes
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.simulated_gpu.runtime import runtime

_synchronizations = ctypes.c_long.in_dll(runtime, "synchronizations")
_open = []


@dataclass(eq=False)
class Counts:
    launches: Counter = field(default_factory=Counter)  # By the kernel's name.
    waits: Counter = field(default_factory=Counter)  # Of the host for the device, by cause and line of source.
    to_device: Counter = field(default_factory=Counter)  # Bytes, from "pinned" and from "pageable" memory.
    to_host: Counter = field(default_factory=Counter)  # Bytes, likewise.
    attention: Counter = field(default_factory=Counter)  # Forward calls of "flash", "efficient", "cudnn" and "math".
    collectives: Counter = field(default_factory=Counter)  # By name.


@contextmanager
def counting():
    """Yields counts that are complete once the block ends."""
    counts = Counts()
    before = _synchronizations.value
    _open.append(counts)
    try:
        yield counts
    finally:
        _open.remove(counts)
        counts.waits += Counter(synchronize=_synchronizations.value - before)


def machine_bytes_to_host():
    """All that any process of the simulated machine has copied from a device to the host so far."""
    return runtime.machine_bytes_to_host()


def count(kind, name, amount=1):
    for counts in _open:
        getattr(counts, kind)[name] += amount


def host_waits(cause):
    """The host waits for the device, so all that was queued is done afterwards."""
    runtime.finish_copies()
    if _open:
        count("waits", f"{cause} at {_caller()}")


def _caller():
    """The innermost line that is neither torch's nor the simulation's."""
    frame = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "tests.simulated_gpu.")):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}" if frame else "torch"
