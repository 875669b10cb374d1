"""PyTorch's profiler, for the steps of `training.traceSteps`."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from torch import profiler

from nrl_api.storage import fs
from nrl_api.storage.ownership import OwnedFiles
from nrl_trainer.actors.calls import ACTOR_LOST, Handle, remote, result_of

log = logging.getLogger(__name__)
MAX_TRACED_RANKS = 8


class Trace:
    """A profile that is being recorded in a worker. It must begin and end on the thread that does the work."""

    def __init__(self) -> None:
        self._profile = profiler.profile()
        self._profile.start()

    def write(self, file: Path) -> None:
        self._profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            local_file = Path(folder, file.name)
            self._profile.export_chrome_trace(str(local_file))
            fs.copy_in(local_file, file)


class Traceable(Protocol):
    """An actor that can profile itself."""

    def begin_trace(self) -> None: ...

    def end_trace(self, file: Path) -> None: ...


@contextmanager
def traced(
    train_workers: Sequence[Handle[Traceable]], engines: Sequence[Handle[Traceable]], folder: Path
) -> Iterator[None]:
    """Profiles the first train workers and the first engine. A trace that is lost costs no step."""
    workers = {f"rank-{rank}": worker for rank, worker in enumerate(train_workers[:MAX_TRACED_RANKS])}
    if engines:
        workers["engine"] = engines[0]
    try:
        OwnedFiles(folder.parent.parent).claim(folder, [f"{name}.json.gz" for name in workers])
    except OSError as error:
        log.warning("This step is not traced: %s", error)
        workers = {}
    for ref in [remote(worker, Traceable.begin_trace) for worker in workers.values()]:
        with suppress(*ACTOR_LOST):
            result_of(ref)
    yield
    writing = {
        name: remote(worker, Traceable.end_trace, folder / f"{name}.json.gz") for name, worker in workers.items()
    }
    for name, ref in writing.items():
        try:
            result_of(ref)
        except (OSError, *ACTOR_LOST) as error:
            last_line = str(error).strip().rpartition("\n")[2]
            log.warning("Could not write the trace of %s: %s", name, last_line)
    if workers:
        log.info("The traces of this step are in %s", folder)
