"""Lets the processes that a user's code forks end quietly, as the workers of a `multiprocessing.Pool` do by SIGTERM."""

import os
import signal
from functools import cache


@cache
def drop_rays_handler_in_children() -> None:
    """Resets SIGTERM in forked children. Ray's inherited handlers print a crash's stacks and act as if Ray must end."""
    os.register_at_fork(after_in_child=_restore_sigterm)


def _restore_sigterm() -> None:
    # Python knows only of its own handler. Ray's native one runs before it, whichever that is.
    handler = signal.getsignal(signal.SIGTERM)
    is_rays = (getattr(handler, "__module__", None) or "").partition(".")[0] == "ray"
    signal.signal(signal.SIGTERM, signal.SIG_DFL if is_rays or handler is None else handler)
