"""Reads the rows of a data set, as they were written."""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nrl_api.errors import UserError
from nrl_api.spec.data import BUILTIN, DataSet
from nrl_trainer.data.readers import hub_rows, listing
from nrl_trainer.data.readers.formats import arrow_rows, detection
from nrl_trainer.data.readers.store import cache as kept
from nrl_trainer.data.readers.store import row_store
from nrl_trainer.data.table import Row, Table
from nrl_trainer.failures import is_outage
from nrl_trainer.hub.client import HubClient

__all__ = ["Row", "Table", "read"]


def read(source: DataSet, field: str, copy: Path | None, cache: Path | None, client: HubClient | None = None) -> Table:
    """`field` is as in `Data.sets`. A `copy` is read in place of the path. `cache` outlives the attempt."""
    if source.path.startswith(BUILTIN):
        task = importlib.import_module(f"nrl_trainer.tasks.{source.path.removeprefix(BUILTIN)}")
        return Table.of(task.rows(), source.path)
    try:
        parts = listing.parts_of(source, field, copy)
    except OSError as error:
        message = f"spec.data.{field}.path: cannot read {error.filename or source.path}: {error.strerror}"
        raise UserError(message) from (error if is_outage(error) else None)
    if parts is None:
        return _from_hub(source, field, cache, client or HubClient())
    if source.revision:
        raise UserError(f"spec.data.{field}.revision: {source.path} is not on the hub, so it has none; remove it")
    names = listing.expected_columns(source)
    stamps = kept.stamps_of(parts)
    key = kept.key_of(kept.contents(parts, stamps, cache), [(part.member, part.is_txt) for part in parts], names)

    def files() -> Iterator[tuple[str, row_store.Numbered]]:
        yield from ((part.shown, detection.rows(part, names)) for part in parts)
        # Or other rows would be kept under this key.
        if [each[:2] for each in kept.stamps_of(parts).values()] != [each[:2] for each in stamps.values()]:
            raise UserError(
                f"spec.data.{field}.path: {source.path} changed while it was read; wait until it is written"
            )

    rows = kept.rows(key, files, cache)
    return _table(rows, key, [part.shown for part in parts], [part.file.parent for part in parts])


def _from_hub(source: DataSet, field: str, cache: Path | None, client: HubClient) -> Table:
    loaded = hub_rows.load(source, field, client)
    # Its files are named for the commit. As Arrow, images stay the bytes that they are.
    key = kept.key_of(loaded.cache_files, loaded._fingerprint)
    undecoded = loaded.with_format("arrow")
    rows = kept.rows(
        key, lambda: [(source.path, arrow_rows.of_batches(undecoded.iter(arrow_rows.BATCH), source.path))], cache
    )
    table = _table(rows, key, [source.path], [None])
    cached_bytes = (loaded.info.download_size or 0) + (loaded.info.dataset_size or 0)  # Of all its splits.
    return replace(table, disk_bytes=table.disk_bytes + cached_bytes)


def _table(rows: row_store.StoredRows, key: str, shown: Sequence[str], folders: Sequence[Path | None]) -> Table:
    return Table(
        rows=rows,
        columns=rows.summary.columns,
        locate=lambda index: row_store.where(shown[rows.file_of(index)], rows.line_of(index)),
        folder_of=lambda index: folders[rows.file_of(index)],
        fingerprint=rows.summary.fingerprint,
        quick_key=key,
        disk_bytes=rows.summary.size,
    )
