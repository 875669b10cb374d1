"""Finds the files of rows that a path names, in a fixed order."""

# ruff: noqa: PTH110, PTH112 - unlike the methods of Path, these functions never raise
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
_DATA_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)(\.(gz|bz2|xz|zstd?))?$|\.zip$", re.IGNORECASE)
_NEVER_DATA = re.compile(
    r"(^|/)(\.|__MACOSX/|~\$)"
    r"|(^|/)((readme|licen[cs]e|copying|notice|citation|changelog)([-_]\w+)?(\.(md|txt|rst|cff))?|_SUCCESS|_metadata"
    r"|_common_metadata|dataset_(infos?|dict)\.json|dataset-metadata\.json|state\.json|cache-\w+\.arrow)$"
    r"|(~|\.(md|rst|py|pyc|sh|ipynb|ya?ml|toml|ini|pdf|html?|svg|mp[34]|wav|db|log|lock|bak|orig|tmp|crc|md5|sha256))$",
    re.IGNORECASE,
)


def list_data_files(source: DataSet, field: str, copy: Path | None) -> list[DataFile] | None:
    """Returns the files of the set's subset and split, or None if there are none and the path may be a hub id."""
    base, pattern = data_paths.split(source.path)
    root = (copy or Path(base)).absolute()
    path = root / pattern
    if pattern and not os.path.exists(path):  # A name such as rows[1].csv is no glob if there is such a file.
        return _list_glob(root, base, pattern, source, field)
    if os.path.isdir(path):
        return _list_folder(path, source, field)
    if os.path.exists(path):
        return _list_file(path, source, field)
    if data_paths.may_be_an_id(source.path):
        return None
    hint = errors.similar_path_hint(source.path)
    raise UserError(f"spec.data.{field}.path: there is no file or folder {source.path}{hint}")


def expected_columns(source: DataSet) -> list[str]:
    """Returns the columns that the manifest names, which help to find a table's header."""
    in_template = prompt_template.placeholders_in(source.prompt_template or "")
    return sorted(filter(None, [*source.columns.model_dump().values(), *in_template]))


def _list_glob(root: Path, base: str, pattern: str, source: DataSet, field: str) -> list[DataFile]:
    _require_no_split(source, field, "a glob")
    names = data_paths.matches(root, pattern)
    if not names:
        raise UserError(f"spec.data.{field}.path: no file matches {source.path}")
    files = _keep_files_of_rows(_data_files(root, base, names), source, field)
    return splits.select_by_names(files, source, field, is_glob=True)


def _list_folder(folder: Path, source: DataSet, field: str) -> list[DataFile]:
    if names_in_card := splits.select_by_card(folder, source, field):
        return _keep_files_of_rows(_data_files(folder, source.path, names_in_card), source, field)
    files = _keep_files_of_rows(_data_files(folder, source.path, data_paths.files_in(folder)), source, field)
    return splits.select_by_names(files, source, field, is_glob=False)


def _list_file(path: Path, source: DataSet, field: str) -> list[DataFile]:
    """Returns the file itself, or the members of a zip archive, which has splits as a folder does."""
    if not path.is_file():
        raise UserError(f"spec.data.{field}.path: {source.path} is a pipe or a device; save its rows in a file")
    file = DataFile(path, label=source.path, name=path.name)
    if file.members() == [file]:
        _require_no_split(source, field, "a file")
        return [file]
    return splits.select_by_names(_keep_files_of_rows([file], source, field), source, field, is_glob=False)


def _data_files(folder: Path, folder_label: str, names: list[str]) -> list[DataFile]:
    return [DataFile(folder / name, label=str(PurePosixPath(folder_label, name)), name=name) for name in names]


def _require_no_split(source: DataSet, field: str, kind: str) -> None:
    if source.subset or source.split:
        raise UserError(f"spec.data.{field}: {source.path} is {kind}, which has no subsets or splits; remove the field")


def _keep_files_of_rows(files: list[DataFile], source: DataSet, field: str) -> list[DataFile]:
    """Opens zip archives, and leaves out what holds no rows.

    Beside files with a data suffix, one with another suffix counts only if it has one of their columns.
    """
    where = f"spec.data.{field}"
    candidates = [file for file in files if _may_hold_rows(file)]
    kept = _expand_archives(candidates)
    certain = [file for file in kept if _has_data_suffix(file)]
    if certain and len(certain) < len(kept):
        expected = expected_columns(source)
        columns = next(filter(None, (_first_row_columns(file, expected) for file in certain)), set())
        kept = [file for file in kept if _has_data_suffix(file) or _shares_a_column(file, columns, expected)]

    kept_paths = {file.path for file in kept}
    if left_out := [file.label for file in candidates if file.path not in kept_paths]:
        log.warning("%s: left out %d files that hold no such rows: %s", where, len(left_out), ", ".join(left_out[:5]))
    if not kept:
        raise UserError(f"{where}.path: {source.path} has no file of rows, such as JSONL, CSV or Parquet")
    return kept


def _expand_archives(files: list[DataFile]) -> list[DataFile]:
    """Replaces each zip archive with those of its members that may hold rows."""
    any_has_data_suffix = any(map(_has_data_suffix, files))
    expanded = []
    for file in files:
        try:
            members = file.members()
        except UserError:
            if any_has_data_suffix and not _has_data_suffix(file):
                continue  # It only lies beside the data, as a spreadsheet may.
            raise
        expanded += sorted(filter(_may_hold_rows, members), key=lambda member: data_paths.natural_sort_key(member.name))
    return expanded


def _has_data_suffix(file: DataFile) -> bool:
    return bool(_DATA_SUFFIX.search(file.name))


def _may_hold_rows(file: DataFile) -> bool:
    name = os.path.normpath(file.name).replace("../", "")
    return not _NEVER_DATA.search(name) and not data_paths.is_image(file.name)


def _shares_a_column(file: DataFile, columns: set[str], expected: Collection[str]) -> bool:
    with suppress(UserError):
        # Notes that lie beside rows with a column `text` are not more of them.
        return not detection.is_prose(file, expected) and bool(_first_row_columns(file, expected) & columns)
    return False


def _first_row_columns(file: DataFile, expected: Collection[str]) -> set[str]:
    with closing(detection.read_rows(file, expected)) as rows:
        _, first_row = next(rows, (0, {}))
        return set(map(column_key, first_row))
