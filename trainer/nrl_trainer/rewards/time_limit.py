"""Ends a plain function that takes too long."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Not SIGALRM, whose one timer math-verify and many graders set and clear for themselves.
_SIGNAL = signal.SIGPROF
_AGAIN_SECONDS = 0.25


class _Late(BaseException):
    """It is no Exception, so that the function's own handlers let it through."""


def overdue(seconds: float) -> TimeoutError:
    return TimeoutError(f"it took more than its timeoutSeconds, {seconds:g}")


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """In the main thread. Also a block that swallows the interruption ends with a TimeoutError."""
    deadline = time.monotonic() + seconds
    over = threading.Event()
    late = False

    def interrupt(*_: object) -> None:
        nonlocal late
        if not over.is_set() and time.monotonic() >= deadline:
            late = True
            raise _Late

    def wake() -> None:
        while not over.wait(max(deadline - time.monotonic(), _AGAIN_SECONDS)):
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    signal.signal(_SIGNAL, interrupt)  # It stays, since a signal that is still on its way would end the process.
    # The thread ends a wait. The timer ends a computation that never lets a thread run, such as a regular expression.
    threading.Thread(target=wake, daemon=True).start()
    signal.setitimer(signal.ITIMER_PROF, seconds, _AGAIN_SECONDS)
    try:
        try:
            yield
        finally:
            over.set()
    except _Late as error:
        raise overdue(seconds) from error
    finally:
        over.set()
        signal.setitimer(signal.ITIMER_PROF, 0)
    if late:
        raise overdue(seconds)
