"""Interrupts a plain function that takes too long, by a signal whose handler raises in the main thread."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Not SIGALRM, whose one timer math-verify and many graders set and clear for themselves.
_SIGNAL = signal.SIGPROF
_REPEAT_SECONDS = 0.25  # The interruption is repeated, in case the function swallows it.


class _Interrupt(BaseException):
    """Interrupts the function. It is no Exception, so that the function's own handlers let it through."""


def timeout_error(seconds: float) -> TimeoutError:
    return TimeoutError(f"it took more than its timeoutSeconds, {seconds:g}")


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Ends the block with a TimeoutError after `seconds`, even if it swallows the interruption. Main thread only."""
    deadline = time.monotonic() + seconds
    finished = threading.Event()
    timed_out = False

    def interrupt(*_: object) -> None:
        nonlocal timed_out
        if not finished.is_set() and time.monotonic() >= deadline:
            timed_out = True
            raise _Interrupt

    def send_signals() -> None:
        while not finished.wait(max(deadline - time.monotonic(), _REPEAT_SECONDS)):
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    signal.signal(_SIGNAL, interrupt)  # It stays, since a signal that is still on its way would end the process.
    # The thread ends a wait. The timer ends a computation that never lets a thread run, such as a regular expression.
    threading.Thread(target=send_signals, daemon=True).start()
    signal.setitimer(signal.ITIMER_PROF, seconds, _REPEAT_SECONDS)
    try:
        try:
            yield
        finally:
            finished.set()
    except _Interrupt as error:
        raise timeout_error(seconds) from error
    finally:
        finished.set()
        signal.setitimer(signal.ITIMER_PROF, 0)
    if timed_out:
        raise timeout_error(seconds)
