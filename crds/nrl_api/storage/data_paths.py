"""Finds the files that a data set's path names. The plugin snapshots the same ones that the trainer reads."""

# ruff: noqa: PTH110, PTH112, PTH113, PTH207 - unlike the methods of Path, these never raise, and skip hidden files
import glob
import os
import re
from pathlib import Path, PurePosixPath

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_WILDCARD = re.compile(r"[*?[]")
_ESCAPED = re.compile(r"\[([*?[])\]")
_HUB_ID = re.compile(r"\w[-.\w]*(/[-.\w]+)?")
_DATA_FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|xlsx?|gz|bz2|xz|zstd?|zip)$", re.IGNORECASE)
_NOT_DATA = ("pyvenv.cfg", "logs/attempt-1.log")  # A Python environment, or a run directory.


def split(path: str) -> tuple[str, str]:
    """Returns the folder in which a glob starts, and its pattern from there. Any other path has an empty pattern."""
    parts = PurePosixPath(path).parts
    for index, part in enumerate(parts):
        if _WILDCARD.search(_ESCAPED.sub("", part)):
            base = str(PurePosixPath(*parts[:index]))
            return _ESCAPED.sub(r"\1", base), "/".join(parts[index:])
    return path, ""


def may_be_an_id(path: str) -> bool:
    """Whether the path could be the id of a data set on the hub."""
    return bool(_HUB_ID.fullmatch(path)) and not _DATA_FILE_SUFFIX.search(path)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def exists(base: Path, pattern: str) -> bool:
    """Whether the two parts that `split` returned name anything."""
    return os.path.exists(base / pattern) or bool(pattern and matches(base, pattern))


def list_files(base: Path, pattern: str) -> list[str]:
    """Returns the files that the parts from `split` name.

    A name such as `rows[1].csv` means that file, if it exists.
    """
    if os.path.isdir(base / pattern):
        return [str(PurePosixPath(pattern, name)) for name in files_in(base / pattern)]
    return [pattern] if os.path.exists(base / pattern) else matches(base, pattern)


def matches(base: Path, pattern: str) -> list[str]:
    """Returns the files below `base` that match the glob, in natural order."""
    names = glob.glob(pattern, root_dir=base, recursive=True)
    # A file that links lead to again is still one file.
    by_real_location = {
        (os.path.realpath((base / name).parent), PurePosixPath(name).name): name
        for name in sorted(names, key=lambda name: (len(name), name), reverse=True)
        if os.path.isfile(base / name) or not os.path.exists(base / name)
    }
    return sorted(by_real_location.values(), key=natural_sort_key)


def files_in(folder: Path) -> list[str]:
    """Returns all files that are not hidden, through links too.

    A broken link is among them, so that it is not missed.
    """
    names = []
    seen = {os.path.realpath(folder)}
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        for name in sorted(folders):
            real = os.path.realpath(Path(parent, name))
            if name.startswith(".") or real in seen or any(os.path.exists(f"{real}/{marker}") for marker in _NOT_DATA):
                folders.remove(name)
            else:
                seen.add(real)
        folders.sort()
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        names += [
            path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path) or not os.path.exists(path)
        ]
    return sorted(names, key=natural_sort_key)


def natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Sorts part-2 before part-10, in every locale."""
    runs = re.split(r"([0-9]+)", name)  # Every second one is a number.
    return [int(run) if index % 2 else run.lower() for index, run in enumerate(runs)], name


def _raise(error: OSError) -> None:
    raise error
