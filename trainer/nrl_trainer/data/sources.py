"""Reads the rows of a data set, as they were written."""

import importlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from nrl_api import text
from nrl_api.data import BUILTIN, JSONL_SUFFIXES, DataSet
from nrl_api.errors import UserError, one_line
from nrl_trainer import hub
from nrl_trainer.data.table import Row, Table
from nrl_trainer.diagnosis import is_outage

__all__ = ["Row", "Table", "read"]


def read(source: DataSet, field: str, copy: Path | None, cache: Path | None) -> Table:
    """`field` is as in `Data.sets`. A `copy` is read in place of the path. `cache` outlives the attempt."""
    path = source.path
    if path.startswith(BUILTIN):
        task = importlib.import_module(f"nrl_trainer.tasks.{path.removeprefix(BUILTIN)}")
        return Table.of(task.rows(), path)
    if path.endswith(JSONL_SUFFIXES) or (copy or Path(path)).is_file():
        if source.subset or source.split:
            raise UserError(
                f"spec.data.{field}: {path} is a file, and only a Hugging Face data set has subsets and splits"
            )
        return _from_file(path, field, copy)
    return _from_hub(source, field, copy)


def _from_file(path: str, field: str, copy: Path | None) -> Table:
    try:
        content = text.decode((copy or Path(path)).read_bytes(), path)
    except OSError as error:
        message = f"spec.data.{field}.path: cannot read {path}: {error.strerror}{hub.or_nearby(path)}"
        raise UserError(message) from (error if is_outage(error) else None)
    rows, numbers = [], []
    # Not `splitlines`, which also splits at characters that JSON allows in a string.
    for number, line in enumerate(content.split("\n"), 1):
        # Files joined with `cat` keep their byte-order marks.
        if line := line.removeprefix("\ufeff").strip():
            rows.append(_row(line, f"{path}:{number}"))
            numbers.append(number)
    folder = (copy or Path(path)).parent
    return replace(Table.of(rows, path), locate=lambda index: f"{path}:{numbers[index]}", folder_of=lambda _: folder)


def _row(line: str, where: str) -> Row:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Row:
        seen: Row = {}
        for key, value in pairs:
            if key in seen:
                raise UserError(one_line(f"{where}: the key {key} is given twice"))
            seen[key] = value
        return seen

    if not line.startswith("{"):
        raise UserError(f"{where}: not a JSON object; the file must be JSONL, with one object on each line")
    try:
        row: Row = json.loads(line, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise UserError(f"{where}: not valid JSON at column {error.colno}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise UserError(f"{where}: a number is too long, or the nesting too deep") from None
    return row


def _from_hub(source: DataSet, field: str, copy: Path | None) -> Table:
    import datasets  # Takes seconds, which a run on a file need not pay.

    if source.path.startswith(("/", ".", "~")) and not (copy or Path(source.path)).exists():
        raise UserError(f"spec.data.{field}.path: there is no file or folder {source.path}{hub.or_nearby(source.path)}")
    datasets.disable_progress_bars()
    try:
        rows = datasets.load_dataset(str(copy or source.path), source.subset, split=source.split or "train")
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        if refusal := hub.refusal(error, source.path):
            raise UserError(f"spec.data.{field}.path: {refusal}") from None
        raise UserError(one_line(f"spec.data.{field}: cannot load {source.path}: {error}", 400)) from error
    return Table.of(rows.to_list(), source.path)
