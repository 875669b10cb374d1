"""`python -m nrl_operator.transfer VERB LOCATION …`, which the plugin runs in a pod that can reach a run's storage."""

import secrets
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nrl_api import places


def read(file: Path, offset: str, size: str) -> None:
    """A missing file is empty."""
    with suppress(FileNotFoundError), file.open("rb") as stream:
        stream.seek(int(offset))
        sys.stdout.buffer.write(stream.read(int(size)))


def checksum(file: Path) -> None:
    print(places.sha256(file) or "")


def write(file: Path, digest: str) -> None:
    """From standard input. Another launch may be writing the same file, and a lost connection looks like its end."""
    places.make_folder(file.parent)
    draft = file.with_name(f"{file.name}.{secrets.token_hex(4)}{places.UNFINISHED}")
    try:
        with draft.open("wb") as stream:
            shutil.copyfileobj(sys.stdin.buffer, stream)
        if places.sha256(draft) != digest:
            raise OSError("the upload was cut short")
        places.flush(draft)
        draft.rename(file)
    finally:
        draft.unlink(missing_ok=True)


if __name__ == "__main__":
    verb, location, *arguments = sys.argv[1:]
    try:
        with places.as_os_errors(target := places.place(location)):
            verbs: dict[str, Callable[..., None]] = {"read": read, "checksum": checksum, "write": write}
            verbs[verb](target, *arguments)
    except OSError as error:
        sys.exit(f"cannot use {location}: {error}")
