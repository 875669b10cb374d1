"""A pdb whose clients may come and go while the process stays paused."""

import pdb
import sys
from types import FrameType
from typing import IO, Any, cast

from nrl_pod.debugger.client import Client
from nrl_pod.debugger.ide import Ide
from nrl_pod.debugger.server import DebugServer


def location_of(frame: FrameType, line: int | None = None) -> str:
    """Returns the file, the line and the function of a frame."""
    return printable(f"{frame.f_code.co_filename}:{line or frame.f_lineno} in {frame.f_code.co_name}")


def printable(text: str) -> str:
    """Returns the text as one short line that can be encoded."""
    return " ".join(text.encode(errors="backslashreplace").decode().split())[:500]


class Console(pdb.Pdb):
    """The pdb session of one pause."""

    def __init__(self, server: DebugServer, who: str, origin: str) -> None:
        """`origin` is the place where the pause began."""
        super().__init__(skip=[f"{__package__}.*"], nosigint=True, readrc=False)
        self.use_rawinput = False
        self._server = server
        self._who = who
        self._origin = origin
        self._left = False
        self._continued = False

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        """pdb calls this wherever it stops."""
        assert frame
        with self._server.paused(self._who, location_of(frame), None):
            debugger = self._serve_clients(frame, traceback)
            if not isinstance(debugger, Client):
                self.clear_all_breaks()
                self.set_continue()
        if isinstance(debugger, Ide):
            debugger.stop_in(frame)
        elif debugger and self._continued and not self.breaks:
            debugger.end("continued")

    def post_mortem(self, error: BaseException, summary: str) -> None:
        """Pauses in the traceback of an exception, until a debugger lets the process go on."""
        self.reset()
        tracing = sys.gettrace()
        with self._server.paused(self._who, self._origin, summary):
            debugger = self._serve_clients(None, error.__traceback__)
            sys.settrace(tracing)  # `continue` turns off whatever there was, as for an IDE.
            if isinstance(debugger, Ide):
                debugger.post_mortem(error)
        if isinstance(debugger, Client):
            debugger.end("continued")

    def _serve_clients(self, frame: FrameType | None, traceback: Any) -> Client | Ide | None:
        """Runs pdb for one client after another, until a command lets the process run. Returns the last one."""
        while isinstance(debugger := self._server.wait(), Client):
            self.stdin = self.stdout = cast(IO[str], debugger)
            self._left = False
            self._continued = False
            super().interaction(frame, traceback)
            if not self._left:
                break
            debugger.end("left")
        return debugger

    def set_continue(self) -> None:
        self._continued = True
        super().set_continue()

    def do_quit(self, arg: str) -> bool:
        """q(uit) | exit

        Leave the debugger. The process stays paused.
        """
        self._left = True
        return True

    do_q = do_exit = do_EOF = do_quit

    def do_skip(self, arg: str) -> bool | None:
        """skip

        Continue, and let this process pass over this breakpoint() from now on.
        """
        self._server.skipped.add(self._origin)
        return self.do_continue("")

    def do_run(self, arg: str) -> None:
        """Not available in a run."""
        self.error("not available in a run")  # `run` would raise into the program, and `interact` read its input.

    do_restart = do_interact = do_run
