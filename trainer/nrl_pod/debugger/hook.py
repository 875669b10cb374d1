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
FOLDER_VARIABLE = "NRL_DEBUG_DOOR"  # The pod folder. It is empty unless the run is being debugged.


class _ProcessState:
    """What the debugger knows of this process. A forked child starts with a new one."""

    def __init__(self) -> None:
        self.who = "A worker process"
        self.warned = False
        self.had_post_mortem = False
        self.server: DebugServer | None = None
        self.server_lock = threading.Lock()


_process = _ProcessState()


def enabled() -> bool:
    """Whether the run is being debugged."""
    return bool(os.environ.get(FOLDER_VARIABLE))


def is_paused() -> bool:
    """Whether a thread of this process waits for a debugger, or is in one."""
    server = _process.server
    return bool(server and (server.paused_thread or server.attached))


def install(who: str | None = None) -> None:
    """Makes `breakpoint()` call `pause`, here and in child processes.

    `who` names this process to the user. Ray overwrites PYTHONBREAKPOINT as it connects, so this process itself relies
    on `sys.breakpointhook`.
    """
    sys.breakpointhook = pause
    os.environ["PYTHONBREAKPOINT"] = f"{__name__}.{pause.__name__}"
    _process.who = who or _process.who


def pause(*_: object, **__: object) -> None:
    """Waits for a debugger in the caller's frame. Unless the run is being debugged, it only warns, once."""
    frame = sys._getframe(1)
    if not enabled():
        if not _process.warned:
            _process.warned = True
            message = "breakpoint() at %s:%d is passed over; only the training of a run with launch --debug pauses"
            log.warning(message, frame.f_code.co_filename, frame.f_lineno)
        return
    from nrl_pod.debugger.console import Console, location_of
    from nrl_pod.debugger.ide import Ide

    server = _debug_server()
    where = location_of(frame)
    # Code that is called from the prompt may have a breakpoint too.
    if server.released or where in server.skipped or server.paused_thread == threading.get_ident():
        return
    with server.paused(_process.who, where, None):
        if not server.attached:
            log.warning("%s is paused at %s", _process.who, where)
        debugger = server.wait()
    if isinstance(debugger, Ide):
        debugger.stop_in(frame)
    elif debugger:
        Console(server, _process.who, where).set_trace(frame)


def post_mortem(error: BaseException) -> None:
    """Waits for a debugger in the traceback of a process's first error. Later errors follow from that one."""
    if not enabled() or _process.had_post_mortem or not error.__traceback__ or _debug_server().released:
        return
    from nrl_pod.debugger.console import Console, location_of, printable

    _process.had_post_mortem = True
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    where = location_of(frame, line)
    summary = printable("".join(traceback.format_exception_only(error)))
    log.warning("%s is paused at %s after %s", _process.who, where, summary)
    Console(_debug_server(), _process.who, where).post_mortem(error, summary)


def _debug_server() -> "DebugServer":
    from nrl_pod.debugger.server import DebugServer

    with _process.server_lock:
        _process.server = _process.server or DebugServer(Path(os.environ[FOLDER_VARIABLE]))
        return _process.server


def _after_fork() -> None:
    global _process
    if _process.server:
        _process.server.close_inherited()
    _process = _ProcessState()


os.register_at_fork(after_in_child=_after_fork)
