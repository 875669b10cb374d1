"""What `breakpoint()` does in a run. Ray's own hook would open a port to the cluster's network."""

import logging
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nrl_pod.debugger.server import DebugServer

log = logging.getLogger(__name__)
FOLDER_VARIABLE = "NRL_DEBUG_DOOR"  # Empty unless the run is being debugged.


class _Process:
    def __init__(self) -> None:
        self.who = "A worker process"
        self.warned = self.examined = False
        self.station: DebugServer | None = None
        self.opening = threading.Lock()


_process = _Process()


def enabled() -> bool:
    return bool(os.environ.get(FOLDER_VARIABLE))


def install(who: str | None = None) -> None:
    """Ray overwrites the variable as it connects. It is only for the processes that this one starts."""
    sys.breakpointhook = pause
    os.environ["PYTHONBREAKPOINT"] = f"{__name__}.{pause.__name__}"
    _process.who = who or _process.who


def pause(*_: object, **__: object) -> None:
    frame = sys._getframe(1)
    if not enabled():
        if not _process.warned:
            _process.warned = True
            message = "breakpoint() at %s:%d is passed over; only the training of a run with launch --debug pauses"
            log.warning(message, frame.f_code.co_filename, frame.f_lineno)
        return
    from nrl_pod.debugger.console import Console, place
    from nrl_pod.debugger.ide import Ide

    station = _station()
    where = place(frame)
    # Code that is called from the prompt may have a breakpoint too.
    if station.released or where in station.skipped or station.paused_thread == threading.get_ident():
        return
    with station.paused(_process.who, where, None):
        if not station.attached:
            log.warning("%s is paused at %s", _process.who, where)
        debugger = station.wait()
    if isinstance(debugger, Ide):
        debugger.stop_in(frame)
    elif debugger:
        Console(station, _process.who, where).set_trace(frame)


def post_mortem(error: BaseException) -> None:
    """Only for a process's first error, since the later ones follow from it."""
    if not enabled() or _process.examined or not error.__traceback__ or _station().released:
        return
    from nrl_pod.debugger.console import Console, place, printable

    _process.examined = True
    where = place(*list(traceback.walk_tb(error.__traceback__))[-1])
    summary = printable("".join(traceback.format_exception_only(error)))
    log.warning("%s is paused at %s after %s", _process.who, where, summary)
    Console(_station(), _process.who, where).examine(error, summary)


def _station() -> "DebugServer":
    from nrl_pod.debugger.server import DebugServer

    with _process.opening:
        _process.station = _process.station or DebugServer(Path(os.environ[FOLDER_VARIABLE]))
        return _process.station


def _after_fork() -> None:
    global _process
    if _process.station:
        _process.station.forsake()
    _process = _Process()


os.register_at_fork(after_in_child=_after_fork)
