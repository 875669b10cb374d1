"""Reads the rows of a data set from wherever its path points: a built-in task, a function, files, or the hub."""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nrl_api.errors import UserError
from nrl_api.spec.data import BUILTIN, DataSet
from nrl_trainer.data.readers import generated, hub_rows, listing
from nrl_trainer.data.readers.formats import arrow_rows, detection
from nrl_trainer.data.readers.formats.data_file import DataFile
from nrl_trainer.data.readers.formats.row_types import format_location
from nrl_trainer.data.readers.store import cache
from nrl_trainer.data.readers.store.row_store import FileRows, StoredRows
from nrl_trainer.data.table import Table
from nrl_trainer.failures import is_outage
from nrl_trainer.hub.client import HubClient


def read(
    source: DataSet,
    field: str,
    copy: Path | None,
    cache_folder: Path | None,
    client: HubClient | None = None,
    project: Path | None = None,
) -> Table:
    """Returns the rows of a data set, as they were written.

    `field` is the set's place under `spec.data`, such as `eval[0]`. A `copy`, from the code snapshot, is read in place
    of the path. `cache_folder` keeps the parsed rows for later attempts. A function that makes the rows is imported
    from `project`.
    """
    if source.row_function:
        return generated.rows_of_function(source, field, (project or Path()).absolute())
    if source.rows:
        return generated.environment_tasks(source)
    if source.path.startswith(BUILTIN):
        task = importlib.import_module(f"nrl_trainer.tasks.{source.path.removeprefix(BUILTIN)}")
        return Table.of(task.rows(), source.path)
    try:
        files = listing.list_data_files(source, field, copy)
    except OSError as error:
        message = f"spec.data.{field}.path: cannot read {error.filename or source.path}: {error.strerror}"
        raise UserError(message) from (error if is_outage(error) else None)
    if files is None:
        return _read_from_hub(source, field, cache_folder, client or HubClient())
    if source.revision:
        raise UserError(f"spec.data.{field}.revision: {source.path} is not on the hub, so it has none; remove it")
    return _read_files(files, source, field, cache_folder)


def _read_files(files: list[DataFile], source: DataSet, field: str, cache_folder: Path | None) -> Table:
    expected_columns = listing.expected_columns(source)
    stats = cache.stat_files(files)
    digest = cache.content_digest(files, stats, cache_folder)
    key = cache.make_key(digest, [(file.member, file.is_txt) for file in files], expected_columns)

    def parse() -> Iterator[FileRows]:
        for file in files:
            yield file.label, detection.read_rows(file, expected_columns)
        if cache.were_modified(files, stats):  # Other rows would be cached under this key.
            raise UserError(
                f"spec.data.{field}.path: {source.path} changed while it was read; wait until it is written"
            )

    rows = cache.load_or_parse(key, parse, cache_folder)
    return _as_table(rows, key, [file.label for file in files], [file.path.parent for file in files])


def _read_from_hub(source: DataSet, field: str, cache_folder: Path | None, client: HubClient) -> Table:
    dataset = hub_rows.load(source, field, client)
    key = cache.make_key(dataset.cache_files, dataset._fingerprint)  # Those files are named for the commit.
    arrow_dataset = dataset.with_format("arrow")  # As Arrow, images stay the bytes that they are.

    def parse() -> Iterator[FileRows]:
        yield source.path, arrow_rows.rows_of_batches(arrow_dataset.iter(arrow_rows.BATCH_ROWS), source.path)

    rows = cache.load_or_parse(key, parse, cache_folder)
    table = _as_table(rows, key, [source.path], [None])
    hub_cache_bytes = (dataset.info.download_size or 0) + (dataset.info.dataset_size or 0)  # These cover all splits.
    return replace(table, disk_bytes=table.disk_bytes + hub_cache_bytes)


def _as_table(rows: StoredRows, cache_key: str, labels: Sequence[str], folders: Sequence[Path | None]) -> Table:
    """`labels` and `folders` have an entry for each file."""
    return Table(
        rows=rows,
        columns=rows.footer.columns,
        locate=lambda index: format_location(labels[rows.file_of(index)], rows.line_of(index)),
        folder_of=lambda index: folders[rows.file_of(index)],
        fingerprint=rows.footer.fingerprint,
        cache_key=cache_key,
        disk_bytes=rows.footer.record_bytes,
    )
