"""Chooses the files of one subset and split, in a folder or an archive that has several.

`datasets` has rules for this too. They are not used because it takes seconds to import, does not look into archives,
and takes a folder's files without a word where their splits are unclear.
"""

import logging
import re
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from nrl_api import text
from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.data import DataSet
from nrl_api.storage import data_paths
from nrl_trainer.data.readers.formats.data_file import DataFile

log = logging.getLogger(__name__)
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SHARD_NUMBER_AND_SUFFIX = re.compile(r"([-_]\d+(-of-\d+.*)?)?(\..*)?$")
_FRONT_MATTER = re.compile(r"---\n(.*?)\n---", re.DOTALL)


def select_by_names(files: list[DataFile], source: DataSet, field: str, *, is_glob: bool) -> list[DataFile]:
    """Returns the files whose paths name the subset and the split, as main/train-00000-of-00002.parquet does."""
    where = f"spec.data.{field}"
    if source.subset:
        folders = [file.name.partition("/")[0] for file in files if "/" in file.name]
        if source.subset not in folders:
            raise _not_found(f"{where}.subset", source, f"folder {source.subset}", folders)
        files = [file for file in files if file.name.startswith(f"{source.subset}/")]
    split_by_file = {file: _split_of(file.name.removeprefix(f"{source.subset}/")) for file in files}
    splits = set(split_by_file.values())

    if source.split:
        selected = [file for file in files if source.split in _possible_split_names(file)]
        if not selected:
            standard_split = _SPLIT_BY_WORD.get(source.split.lower(), "")
            selected = [file for file in files if split_by_file[file] == standard_split]
        if not selected:
            raise _not_found(f"{where}.split", source, f"files of a split {source.split}", sorted(filter(None, splits)))
        return selected
    if len(splits) == 1 or splits <= {"train", None}:
        return files
    if "train" in splits and None not in splits and not is_glob and not field.startswith("eval"):
        log.info("%s: reading only the files of the split train in %s", where, source.path)
        return [file for file in files if split_by_file[file] == "train"]

    first_file_by_split = {split: file.label for file, split in reversed(split_by_file.items())}
    examples = " and ".join(first_file_by_split.values())
    hint = "narrow the pattern" if is_glob else f"set {where}.split, or name the files with a glob"
    raise UserError(one_line(f"{where}.path: {source.path} has files of several splits, as {examples}; {hint}"))


def select_by_card(folder: Path, source: DataSet, field: str) -> list[str] | None:
    """Returns the files that the README of a hub repository lists for the subset and split, if it lists any."""
    where = f"spec.data.{field}"
    try:
        configs = _read_configs(folder / "README.md")
        patterns_by_split = _patterns_by_split(_select_config(configs, source, where)) if configs else {}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(f"{source.path}/README.md:1: its configs are not as the hub takes them; mend them") from None
    splits = list(patterns_by_split)
    if not splits:
        return None
    if not source.split and len(splits) > 1 and field.startswith("eval"):
        raise UserError(one_line(f"{where}.split: {source.path} has several; choose from {', '.join(splits)}"))
    split = source.split or "train"
    if split not in splits:
        raise _not_found(f"{where}.split", source, f"split {split}", splits)

    names = []
    for pattern in patterns_by_split[split]:
        matches = data_paths.matches(folder, pattern)
        if not matches:
            raise UserError(one_line(f"{where}.path: {source.path} lacks {pattern}, which its README lists; fetch it"))
        names += matches
    return list(dict.fromkeys(names))


def _read_configs(card: Path) -> dict[str, Any]:
    """Returns the `configs` in the front matter of a data set's card, by the names of their subsets."""
    content = card.read_bytes() if card.is_file() else b""
    if b"configs:" not in content:
        return {}
    front_matter = _FRONT_MATTER.match(text.decode(content, str(card)))
    if not front_matter:
        return {}
    configs = yaml.safe_load(front_matter[1]).get("configs") or ()
    return {str(config.get("config_name", "default")): config for config in configs}


def _select_config(configs: dict[str, Any], source: DataSet, where: str) -> Any:
    defaults = (name for name, config in configs.items() if config.get("default") or name == "default")
    subset = source.subset or next(defaults, None)
    if not subset:
        if len(configs) > 1:
            raise UserError(one_line(f"{where}.subset: {source.path} has several; choose from {', '.join(configs)}"))
        return next(iter(configs.values()))
    if subset not in configs:
        raise _not_found(f"{where}.subset", source, f"subset {subset}", list(configs))
    return configs[subset]


def _patterns_by_split(config: dict[str, Any]) -> dict[str, list[str]]:
    data_files = config.get("data_files") or []
    if not isinstance(data_files, dict):
        entries = _as_list(data_files)
        if entries and all(isinstance(entry, str) for entry in entries):
            data_files = {"train": entries}
        else:
            data_files = {entry["split"]: entry["path"] for entry in entries}
    data_dir = PurePosixPath(config.get("data_dir") or "")
    return {str(split): [str(data_dir / path) for path in _as_list(paths)] for split, paths in data_files.items()}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _split_of(name: str) -> str | None:
    """Returns the split that a path names. The last word counts, since a train folder may have a test file."""
    words = (word.lower() for word in reversed(_WORD.findall(name)))
    return next((_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD), None)


def _possible_split_names(file: DataFile) -> list[str]:
    """Returns the file's bare name, and the names of those of its folders that do not contradict it."""
    *folders, file_name = file.name.split("/")
    file_split = _split_of(file_name)
    agreeing_folders = [folder for folder in folders if file_split in (None, _split_of(folder))]
    return [*agreeing_folders, _SHARD_NUMBER_AND_SUFFIX.sub("", file_name, 1)]


def _not_found(where: str, source: DataSet, what: str, choices: list[str]) -> UserError:
    """`what` ends with the name that was not found."""
    hint = suggestion(what.split()[-1], choices) if choices else "remove the field"
    return UserError(one_line(f"{where}: {source.path} has no {what}; {hint}"))
