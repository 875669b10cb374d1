"""Keeps Python's garbage collector from slowing down a step."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def only_of_new_objects() -> Iterator[None]:
    """Has collections pass over all that exists now, which reference counts still free.

    The samples of a large step set off full collections. Each would go through all objects of torch and transformers,
    which takes as long as the rest of the driver's work on ten million tokens.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
