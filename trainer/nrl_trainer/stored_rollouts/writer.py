"""Stores completions without holding up the loop.

    add ──> the thread makes a table of each batch ──> tables wait ──> the newest file is written again

Each write covers the whole newest file. So after one, tables wait until it has taken a small share of the time since.
`flush` writes at once, and comes before each checkpoint, so that a resumed run misses no row.
"""

import logging
import time
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.rollout import DEFAULT_STORED_SIZE
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.stored_rollouts.files import RolloutFiles
from nrl_trainer.stored_rollouts.rows import GeneratedRows

log = logging.getLogger(__name__)
_CPU_SHARE = 0.005
_MAX_WAITING_BYTES = 2**24  # More than this is written at once, which fills half a file.
_MAX_UNWRITTEN_BYTES = 2**28  # While the storage is full or down.


class RolloutWriter:
    """Takes completions from the driver's main thread. Its private methods run in a thread of their own."""

    def __init__(self, spec: TrainingSpec, directory: RunDirectory, attempt: int) -> None:
        self._data = spec.data
        self._is_enabled = spec.rollout.store_completions is not False
        self._files = RolloutFiles(directory, attempt, in_bytes(spec.rollout.max_stored_size or DEFAULT_STORED_SIZE))
        self._thread = ThreadPoolExecutor(1, "rollouts")
        self._last_task: Future[None] | None = None
        self._waiting: deque[pa.Table] = deque()
        self._next_write = 0.0  # By `time.monotonic`.
        self._is_failing = False

    def rewind(self, step: int, evaluated_steps: Collection[int]) -> None:
        """Forgets what the run will generate again. This comes before any `add`."""
        self._files.rewind(step, evaluated_steps)

    def add(self, rows: GeneratedRows) -> None:
        """Returns at once, unless the rows before are still being written."""
        if self._is_enabled and rows.generated:
            self._wait()
            self._last_task = self._thread.submit(self._add, rows)

    def flush(self) -> None:
        """Writes all that was added. A failure of the storage is only logged."""
        self._wait()
        self._thread.submit(self._write).result()

    def _wait(self) -> None:
        task, self._last_task = self._last_task, None
        if task:
            task.result()

    def _add(self, rows: GeneratedRows) -> None:
        self._waiting.append(rows.to_table(self._data))
        if time.monotonic() >= self._next_write or (
            self._waiting_bytes() > _MAX_WAITING_BYTES and not self._is_failing
        ):
            self._write()
        while self._waiting_bytes() > _MAX_UNWRITTEN_BYTES:
            log.warning("The completions of step %d are not stored", self._waiting.popleft()["step"][0].as_py())

    def _write(self) -> None:
        if not self._waiting:
            return
        started = time.thread_time()
        try:
            self._files.append(pa.concat_tables(self._waiting))
            self._waiting.clear()
            self._files.remove_oldest()
        except OSError as error:
            if not self._is_failing:
                log.warning("Cannot store completions in the run directory, and will keep trying: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False
        self._next_write = time.monotonic() + (time.thread_time() - started) / _CPU_SHARE

    def _waiting_bytes(self) -> int:
        return sum(table.nbytes for table in self._waiting)
