"""Finds the files of rows that a path names, in a fixed order."""

import logging
import os
import re
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from nrl_api.errors import UserError
from nrl_api.spec.data import DataSet
from nrl_api.storage import data_paths
from nrl_trainer.data.columns import prompt_template
from nrl_trainer.data.readers import splits
from nrl_trainer.data.readers.formats import detection
from nrl_trainer.data.readers.formats.data_file import DataFile
from nrl_trainer.data.table import column_key
from nrl_trainer.hub import errors

log = logging.getLogger(__name__)
_SURELY_ROWS = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)(\.(gz|bz2|xz|zstd?))?$|\.zip$", re.IGNORECASE)
_NEVER_ROWS = re.compile(
    r"(^|/)(\.|__MACOSX/|~\$)"
    r"|(^|/)((readme|licen[cs]e|copying|notice|citation|changelog)([-_]\w+)?(\.(md|txt|rst|cff))?|_SUCCESS|_metadata"
    r"|_common_metadata|dataset_(infos?|dict)\.json|dataset-metadata\.json|state\.json|cache-\w+\.arrow)$"
    r"|(~|\.(md|rst|py|pyc|sh|ipynb|ya?ml|toml|ini|pdf|html?|svg|mp[34]|wav|db|log|lock|bak|orig|tmp|crc|md5|sha256))$",
    re.IGNORECASE,
)


def parts_of(source: DataSet, field: str, copy: Path | None) -> list[DataFile] | None:
    """None if the path may be a hub id."""
    base, pattern = data_paths.split(source.path)
    where = f"spec.data.{field}"
    root = (copy or Path(base)).absolute()
    if is_glob := bool(pattern) and not os.path.exists(root / pattern):  # noqa: PTH110 - this never raises
        _require_whole(source, where, "a glob")
        if not (names := data_paths.matches(root, pattern)):
            raise UserError(f"{where}.path: no file matches {source.path}")
    elif os.path.isdir(root := root / pattern):  # noqa: PTH112 - nor this
        base = source.path
        if listed := splits.by_card(root, source, field):
            return _rows_among(_parts(root, base, listed), source, where)
        names = data_paths.files_in(root)
    elif os.path.exists(root):  # noqa: PTH110
        return _of_file(DataFile(root, source.path, root.name), source, field)
    elif data_paths.may_be_an_id(source.path):
        return None
    else:
        raise UserError(
            f"{where}.path: there is no file or folder {source.path}{errors.similar_path_hint(source.path)}"
        )
    return splits.by_names(_rows_among(_parts(root, base, names), source, where), source, field, is_glob=is_glob)


def expected_columns(source: DataSet) -> list[str]:
    in_template = prompt_template.names_in(source.prompt_template or "")
    return sorted(filter(None, [*source.columns.model_dump().values(), *in_template]))


def _parts(root: Path, base: str, names: list[str]) -> list[DataFile]:
    return [DataFile(root / name, str(PurePosixPath(base, name)), name) for name in names]


def _of_file(file: DataFile, source: DataSet, field: str) -> list[DataFile]:
    if not file.file.is_file():
        raise UserError(f"spec.data.{field}.path: {source.path} is a pipe or a device; save its rows in a file")
    if file.unpacked() == [file]:
        _require_whole(source, f"spec.data.{field}", "a file")
        return [file]
    return splits.by_names(_rows_among([file], source, f"spec.data.{field}"), source, field, is_glob=False)


def _require_whole(source: DataSet, where: str, kind: str) -> None:
    if source.subset or source.split:
        raise UserError(f"{where}: {source.path} is {kind}, which has no subsets or splits; remove the field")


def _rows_among(files: list[DataFile], source: DataSet, where: str) -> list[DataFile]:
    """A file of an unknown suffix beside those of a known one counts if it has one of their columns."""
    files = [file for file in files if _may_be_rows(file.name)]
    parts = []
    has_sure = any(_SURELY_ROWS.search(file.name) for file in files)
    for file in files:
        with suppress(*([UserError] if has_sure and not _SURELY_ROWS.search(file.name) else [])):
            members = (part for part in file.unpacked() if _may_be_rows(part.name))
            parts += sorted(members, key=lambda part: data_paths.natural_sort_key(part.name))
    sure = [part for part in parts if _SURELY_ROWS.search(part.name)]
    if sure and (doubtful := set(parts) - set(sure)):
        names = expected_columns(source)
        columns = next(filter(None, (_columns(part, names) for part in sure)), set())
        parts = [part for part in parts if part not in doubtful or _goes_with(part, columns, names)]
    read = {part.file for part in parts}
    if others := [file.shown for file in files if file.file not in read]:
        log.warning("%s: left out %d files that hold no such rows: %s", where, len(others), ", ".join(others[:5]))
    if not parts:
        raise UserError(f"{where}.path: {source.path} has no file of rows, such as JSONL, CSV or Parquet")
    return parts


def _may_be_rows(name: str) -> bool:
    return not _NEVER_ROWS.search(os.path.normpath(name).replace("../", "")) and not data_paths.is_image(name)


def _goes_with(part: DataFile, columns: set[str], names: Collection[str]) -> bool:
    with suppress(UserError):
        # Notes that lie beside rows with a column `text` are not more of them.
        return not detection.is_prose(part, names) and bool(_columns(part, names) & columns)
    return False


def _columns(part: DataFile, names: Collection[str]) -> set[str]:
    with closing(detection.rows(part, names)) as rows:
        return {column_key(column) for column in next(rows, (0, {}))[1]}
