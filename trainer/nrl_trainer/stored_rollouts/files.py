"""Writes, trims and removes the Parquet files of `rollouts/`."""

import logging
from collections import deque
from collections.abc import Collection
from pathlib import Path

import pyarrow as pa
from pyarrow import compute, parquet

from nrl_api.storage import fs, rollouts
from nrl_api.storage.ownership import ForeignFileError
from nrl_api.storage.rollouts import RolloutFile
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.stored_rollouts.rows import SCHEMA

log = logging.getLogger(__name__)
# Both count bytes before compression. A search is quick with few files, and its memory follows a row group's size.
_FILE_BYTES = 32 * 2**20
_ROW_GROUP_BYTES = 8 * 2**20
_MIN_FILES = 8  # Within the limit on all files, so that removing the oldest leaves most rows.
_TEXT_COLUMNS = ("prompt", "completion", "messages", "answer", "extra")


class RolloutFiles:
    """The folder, as one attempt writes it. The attempt begins a new file, and never adds to an earlier one's."""

    def __init__(self, directory: RunDirectory, attempt: int, max_bytes: int) -> None:
        self._directory = directory
        self._attempt = attempt
        self._max_bytes = max_bytes
        self._full_files = deque(rollouts.list_files(directory.rollouts))
        self._number = self._full_files[-1].number + 1 if self._full_files else 1
        self._newest = SCHEMA.empty_table()  # What the file with that number holds.
        self._newest_size = 0

    def rewind(self, step: int, evaluated_steps: Collection[int]) -> None:
        """Removes the rows of later steps and of unfinished evaluations, which are the last that were written.

        Only the rows of the last finished evaluation may have come after them, if that ran in the background.
        """
        owned = self._directory.owned
        last_evaluated = max(evaluated_steps, default=-1)
        for file in reversed(list(self._full_files)):
            if not owned.owns(file.path):
                log.warning("%s was changed, so nrl leaves it, although its steps may be taken again", file.path)
                continue
            table = parquet.ParquetFile(pa.BufferReader(fs.read(file.path))).read(use_threads=False)
            is_finished = compute.if_else(
                compute.equal(table["split"], "eval"),
                compute.is_in(table["step"], pa.array(evaluated_steps, pa.int64())),
                compute.less_equal(table["step"], step),
            )
            finished = table.filter(is_finished)
            if not finished.num_rows:
                owned.remove_file(file.path)
                self._full_files.remove(file)
                continue
            if finished.num_rows < table.num_rows:
                size = self._write(file.path, finished)
                self._full_files[self._full_files.index(file)] = file._replace(size=size)
            is_last_evaluation = compute.and_(
                compute.equal(finished["split"], "eval"), compute.equal(finished["step"], last_evaluated)
            )
            if not compute.all(is_last_evaluation).as_py():
                return

    def append(self, table: pa.Table) -> None:
        """Adds rows. After an error they count as not added, and the file has all of them or none."""
        whole = pa.concat_tables([self._newest, table]).combine_chunks()
        path = rollouts.file_path(self._directory.rollouts, self._number)
        try:
            size = self._write(path, whole)
        except ForeignFileError as error:
            log.warning("The completions go on in the next file, since %s", error)
            self._begin_next_file()
            self.append(table)
            return
        self._newest = whole
        self._newest_size = size
        if whole.nbytes >= _FILE_BYTES or size >= self._max_bytes / _MIN_FILES:
            self._full_files.append(RolloutFile(self._number, path, size))
            self._begin_next_file()

    def remove_oldest(self) -> None:
        """Keeps the folder within its limit, though its newest file always stays."""
        total = self._newest_size + sum(file.size for file in self._full_files)
        while total > self._max_bytes and len(self._full_files) + bool(self._newest_size) > 1:
            self._directory.owned.remove_file(self._full_files[0].path)
            total -= self._full_files.popleft().size

    def _begin_next_file(self) -> None:
        self._number += 1
        self._newest = SCHEMA.empty_table()
        self._newest_size = 0

    def _write(self, path: Path, table: pa.Table) -> int:
        """Creates or replaces a file, and returns its size."""
        stream = pa.BufferOutputStream()
        parquet.write_table(
            table,
            stream,
            row_group_size=max(1, table.num_rows * _ROW_GROUP_BYTES // table.nbytes),
            compression="zstd",
            write_statistics=[name for name in table.column_names if name not in _TEXT_COLUMNS],
        )
        data = stream.getvalue().to_pybytes()
        self._directory.require_not_superseded(self._attempt)
        self._directory.owned.write(path, data)
        return len(data)
