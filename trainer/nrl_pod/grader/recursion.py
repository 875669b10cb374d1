"""Lets a solution recurse as deeply as a large input may need."""

import resource
import sys
from contextlib import suppress

_MAX_DEPTH = 200_000
_STACK_BYTES = 120 * 2**20  # Linux leaves at least 128 MiB free below the stack of a process that is already running.


def allow_deep_recursion() -> None:
    sys.setrecursionlimit(_MAX_DEPTH)
    with suppress(ValueError):  # The hard limit is lower.
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, resource.getrlimit(resource.RLIMIT_STACK)[1]))
