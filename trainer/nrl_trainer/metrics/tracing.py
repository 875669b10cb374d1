"""PyTorch's profiler, for the steps of `training.traceSteps`."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from torch import profiler

from nrl_api.storage import fs
from nrl_api.storage.ownership import OwnedFiles
from nrl_trainer.actors.calls import LOSS

log = logging.getLogger(__name__)
MOST_RANKS = 8


class Trace:
    """In a worker. It begins and ends on the thread that does the work."""

    def __init__(self) -> None:
        self._profile = profiler.profile()
        self._profile.start()

    def write(self, file: Path) -> None:
        self._profile.stop()
        with tempfile.TemporaryDirectory() as scratch:
            self._profile.export_chrome_trace(str(draft := Path(scratch, file.name)))
            fs.copy_in(draft, file)


@contextmanager
def traced(ranks: Sequence[Any], engines: Sequence[Any], folder: Path) -> Iterator[None]:
    """A trace that is lost costs no step."""
    workers = {f"rank-{at}": each for at, each in enumerate(ranks[:MOST_RANKS])}
    workers |= {"engine": engines[0]} if engines else {}
    try:
        file_names = [f"{name}.json.gz" for name in workers]
        OwnedFiles(folder.parent.parent).claim(folder, file_names)
    except OSError as error:
        log.warning("This step is not traced: %s", error)
        workers = {}
    for asked in [each.begin_trace.remote() for each in workers.values()]:
        with suppress(*LOSS):
            ray.get(asked)
    yield
    for name, asked in {
        name: each.end_trace.remote(folder / f"{name}.json.gz") for name, each in workers.items()
    }.items():
        try:
            ray.get(asked)
        except (OSError, *LOSS) as error:
            log.warning("Could not write the trace of %s: %s", name, str(error).strip().rpartition("\n")[2])
    if workers:
        log.info("The traces of this step are in %s", folder)
