"""Which files the path of a data set names. The plugin freezes the same ones that the trainer reads."""

# ruff: noqa: PTH110, PTH112, PTH113, PTH207 - unlike the methods of Path, these never raise, and skip hidden files
import glob
import os
import re
from pathlib import Path, PurePosixPath

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_WILDCARD = re.compile(r"[*?[]")
_ESCAPED = re.compile(r"\[([*?[])\]")
_ID = re.compile(r"\w[-.\w]*(/[-.\w]+)?")
_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|xlsx?|gz|bz2|xz|zstd?|zip)$", re.IGNORECASE)
_NOT_DATA = ("pyvenv.cfg", "logs/attempt-1.log")  # A Python environment, or a run directory.


def split(path: str) -> tuple[str, str]:
    """The folder in which a glob starts, and its pattern from there. Any other path has no pattern."""
    parts = PurePosixPath(path).parts
    at = next((at for at, part in enumerate(parts) if _WILDCARD.search(_ESCAPED.sub("", part))), None)
    return (path, "") if at is None else (_ESCAPED.sub(r"\1", str(PurePosixPath(*parts[:at]))), "/".join(parts[at:]))


def may_be_an_id(path: str) -> bool:
    return bool(_ID.fullmatch(path)) and not _FILE.search(path)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def exists(base: Path, pattern: str) -> bool:
    return os.path.exists(base / pattern) or bool(pattern and matches(base, pattern))


def list_files(base: Path, pattern: str) -> list[str]:
    """What is below `base`, which `split` gave. A name such as `rows[1].csv` means that file, if there is one."""
    if os.path.isdir(base / pattern):
        return [str(PurePosixPath(pattern, name)) for name in files_in(base / pattern)]
    return [pattern] if os.path.exists(base / pattern) else matches(base, pattern)


def matches(base: Path, pattern: str) -> list[str]:
    found = glob.glob(pattern, root_dir=base, recursive=True)
    # A file that links lead to again is still one file.
    once = {
        (os.path.realpath((base / name).parent), PurePosixPath(name).name): name
        for name in sorted(found, key=lambda name: (len(name), name), reverse=True)
        if os.path.isfile(base / name) or not os.path.exists(base / name)
    }
    return sorted(once.values(), key=natural_sort_key)


def files_in(folder: Path) -> list[str]:
    """All that are not hidden, through links too. A link to nothing is among them, so that it is not missed."""
    found = []
    seen = {os.path.realpath(folder)}
    for parent, folders, files in os.walk(folder, onerror=_fail, followlinks=True):
        for name in sorted(folders):
            real = os.path.realpath(Path(parent, name))
            if name.startswith(".") or real in seen or any(os.path.exists(f"{real}/{sign}") for sign in _NOT_DATA):
                folders.remove(name)
            else:
                seen.add(real)
        folders.sort()
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        found += [
            path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path) or not os.path.exists(path)
        ]
    return sorted(found, key=natural_sort_key)


def natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Sorts part-2 before part-10, in every locale."""
    return [int(each) if at % 2 else each.lower() for at, each in enumerate(re.split(r"([0-9]+)", name))], name


def _fail(error: OSError) -> None:
    raise error
