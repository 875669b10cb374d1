"""Chooses the files of one subset and split, in a folder that has several."""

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
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_AFTER_THE_NAME = re.compile(r"([-_]\d+(-of-\d+.*)?)?(\..*)?$")


def by_names(parts: list[DataFile], source: DataSet, field: str, *, is_glob: bool) -> list[DataFile]:
    """As in main/train-00000-of-00002.parquet."""
    where = f"spec.data.{field}"
    if source.subset:
        folders = [part.name.partition("/")[0] for part in parts if "/" in part.name]
        if source.subset not in folders:
            raise _absent(f"{where}.subset", source, f"folder {source.subset}", folders)
        parts = [part for part in parts if part.name.startswith(f"{source.subset}/")]
    splits = {part: _split_of(part.name.removeprefix(f"{source.subset}/")) for part in parts}
    found = set(splits.values())
    if source.split:
        chosen = [part for part in parts if source.split in _names_in(part)]
        chosen = chosen or [part for part in parts if splits[part] == _SPLITS.get(source.split.lower(), "")]
        if not chosen:
            raise _absent(f"{where}.split", source, f"files of a split {source.split}", sorted(filter(None, found)))
        return chosen
    if len(found) == 1 or found <= {"train", None}:
        return parts
    if "train" in found and None not in found and not is_glob and not field.startswith("eval"):
        log.info("%s: reading only the files of the split train in %s", where, source.path)
        return [part for part in parts if splits[part] == "train"]
    examples = " and ".join({split: part.shown for part, split in reversed(splits.items())}.values())
    way_out = "narrow the pattern" if is_glob else f"set {where}.split, or name the files with a glob"
    raise UserError(one_line(f"{where}.path: {source.path} has files of several splits, as {examples}; {way_out}"))


def by_card(folder: Path, source: DataSet, field: str) -> list[str] | None:
    """The files that the README of a hub repository lists. None if it lists none."""
    where = f"spec.data.{field}"
    card = folder / "README.md"
    try:
        configs = {str(each.get("config_name", "default")): each for each in _configs(card)}
        if not configs:
            return None
        defaults = (name for name, each in configs.items() if each.get("default") or name == "default")
        if not (subset := source.subset or next(defaults, None)) and len(configs) > 1:
            raise UserError(one_line(f"{where}.subset: {source.path} has several; choose from {', '.join(configs)}"))
        if subset and subset not in configs:
            raise _absent(f"{where}.subset", source, f"subset {subset}", list(configs))
        splits = _patterns(configs[subset] if subset else next(iter(configs.values())))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(f"{source.path}/README.md:1: its configs are not as the hub takes them; mend them") from None
    if not splits:
        return None
    if not source.split and len(splits) > 1 and field.startswith("eval"):
        raise UserError(one_line(f"{where}.split: {source.path} has several; choose from {', '.join(splits)}"))
    if (split := source.split or "train") not in splits:
        raise _absent(f"{where}.split", source, f"split {split}", list(splits))
    matched = {pattern: data_paths.matches(folder, pattern) for pattern in splits[split]}
    if missing := [pattern for pattern, names in matched.items() if not names]:
        raise UserError(one_line(f"{where}.path: {source.path} lacks {missing[0]}, which its README lists; fetch it"))
    return list(dict.fromkeys(name for names in matched.values() for name in names))


def _configs(card: Path) -> list[Any]:
    content = card.read_bytes() if card.is_file() else b""
    if b"configs:" not in content or not (front := re.match(r"---\n(.*?)\n---", text.decode(content, str(card)), re.S)):
        return []
    return list(yaml.safe_load(front[1]).get("configs") or ())


def _patterns(config: dict[str, Any]) -> dict[str, list[str]]:
    """By split."""
    files = config.get("data_files") or []
    if not isinstance(files, dict):
        listed = _listed(files)
        plain = listed and all(isinstance(each, str) for each in listed)
        files = {"train": listed} if plain else {each["split"]: each["path"] for each in listed}
    above = PurePosixPath(config.get("data_dir") or "")
    return {str(split): [str(above / path) for path in _listed(paths)] for split, paths in files.items()}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _split_of(name: str) -> str | None:
    """The last word counts, since a folder of training data may have a test file."""
    words = (word.lower() for word in reversed(_WORD.findall(name)))
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _names_in(part: DataFile) -> list[str]:
    """Those that could be its split's."""
    *folders, file = part.name.split("/")
    own = _split_of(file)
    return [*(each for each in folders if own in (None, _split_of(each))), _AFTER_THE_NAME.sub("", file, 1)]


def _absent(where: str, source: DataSet, what: str, known: list[str]) -> UserError:
    way_out = suggestion(what.split()[-1], known) if known else "remove the field"
    return UserError(one_line(f"{where}: {source.path} has no {what}; {way_out}"))
