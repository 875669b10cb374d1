"""The files that a paused process leaves in the pod folder, by which others find and reach it."""

import fcntl
import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from nrl_api.protocol.prestop import is_locked

Request = Literal["pdb", "ide", "release"]
Pause = dict[str, Any]  # The fields of `nrl_api.status.Pause` but for the address. That model needs pydantic.


class Marker:
    """The file that shows a pause. It counts only while this process holds its lock, so none outlives its process."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / f"pause-{os.getpid()}.json"
        self._file.unlink(missing_ok=True)
        self._shown: Pause | None = None
        self.lock = self._file.with_suffix(".lock").open("wb")
        fcntl.flock(self.lock, fcntl.LOCK_EX)

    def show(self, pause: Pause | None) -> None:
        """Publishes the pause, or withdraws it if it is None."""
        if pause == self._shown:
            return
        if pause:
            temporary = self._file.with_suffix(".draft")
            temporary.write_text(json.dumps(pause))
            temporary.replace(self._file)
        else:
            self._file.unlink(missing_ok=True)
        self._shown = pause


def pauses(folder: Path) -> list[Pause]:
    """Returns the pauses of all live processes in the pod."""
    paused = []
    for file in sorted(folder.glob("pause-*.json")):
        with suppress(FileNotFoundError):
            if is_locked(file.with_suffix(".lock")):
                paused.append(json.loads(file.read_text()))
    return paused


def socket_path(folder: Path, pid: int) -> Path:
    return folder / f"pause-{pid}.sock"


def call(folder: Path, pid: int, request: Request) -> socket.socket | None:
    """Connects to a paused process and sends it the request. Returns None if the process is gone."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(socket_path(folder, pid)))
        connection.sendall(f"{request}\n".encode())
    except (FileNotFoundError, ConnectionError):
        connection.close()
        return None
    return connection


def release(folder: Path) -> None:
    """Lets the paused processes go on, never to pause again."""
    for pause in pauses(folder):
        if connection := call(folder, pause["pid"], "release"):
            connection.close()
