"""Wraps debugpy, which is loaded and opens a port only once an IDE is asked for."""

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType

_LOOPBACK = "127.0.0.1"


def start_unstoppable(target: Callable[[], None], name: str) -> None:
    """Starts a thread that goes on while debugpy has suspended all others."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    thread.start()


class Ide:
    """An IDE's connection to this process, through debugpy."""

    def __init__(self) -> None:
        self.port: int | None = None

    def listen(self) -> int:
        """Starts debugpy on loopback, and returns its port."""
        os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")  # A warning about Python's frozen modules.
        hook = sys.breakpointhook
        try:
            import debugpy

            debugpy.configure(subProcess=False)  # Or each new process would wait for the IDE, on a port of its own.
            self.port = int(debugpy.listen((_LOOPBACK, 0))[1])
        finally:
            sys.breakpointhook = hook  # debugpy's own passes over a breakpoint unless an IDE is attached.
        return self.port

    @property
    def attached(self) -> bool:
        if not self.port:
            return False
        import debugpy

        return bool(debugpy.is_client_connected())

    def stop_in(self, frame: FrameType) -> None:
        """Stops at the frame's next line. `debugpy.breakpoint` does the same, but could only stop in our own frame."""
        sys.modules["pydevd"].settrace(
            stop_at_frame=frame, trace_only_current_thread=True, patch_multiprocessing=False, notify_stdin=False
        )

    def post_mortem(self, error: BaseException) -> None:
        """Shows the exception in the IDE, and waits until that continues."""
        import debugpy

        debugpy.trigger_exception_handler(error, as_uncaught=False)

    def dismiss(self) -> None:
        """Detaches the IDE for good. Suspended threads go on."""
        if self.port:
            self.port = None
            sys.modules["pydevd"].stoptrace()
