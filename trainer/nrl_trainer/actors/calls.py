"""Calls to several actors at once."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, OutOfMemoryError, RayActorError

LOSS = (RayActorError, ActorUnschedulableError, OutOfMemoryError)  # The process or its pod is gone.
_POLL_SECONDS = 0.25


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


def gather_polling(references: Iterable[Any], poll: Callable[[], None]) -> list[Any]:
    """As `gather`, and calls `poll` several times a second meanwhile."""
    pending = everything = list(references)
    while pending:
        done, pending = ray.wait(pending, timeout=_POLL_SECONDS)
        if done:
            ray.get(done)
        else:
            poll()
    return list(ray.get(everything))


def dead(actors: Sequence[Any], seconds: float) -> list[Any]:
    """Those that Ray knows to be dead within `seconds`. One that is only busy is not."""
    asked = {actor.__ray_ready__.remote(): actor for actor in actors}
    done = ray.wait(list(asked), num_returns=len(asked), timeout=seconds)[0] if asked else []
    found = []
    for answer in done:
        try:
            ray.get(answer)
        except LOSS:
            found.append(asked[answer])
    return found
