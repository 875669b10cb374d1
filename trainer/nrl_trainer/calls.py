"""Calls to several actors at once."""

import time
from collections.abc import Iterable
from typing import Any

import ray


def gather(references: Iterable[Any], deadline: float | None = None) -> list[Any]:
    """Raises at the first failure. Waiting in order could hang on a rank that waits for the failed one.

    `deadline` is on the clock of `time.monotonic`.
    """
    pending = everything = list(references)
    while pending:
        done, pending = ray.wait(pending, timeout=None if deadline is None else max(0, deadline - time.monotonic()))
        if not done:
            raise TimeoutError(f"{len(pending)} of {len(everything)} processes did not answer")
        ray.get(done)
    return list(ray.get(everything))
