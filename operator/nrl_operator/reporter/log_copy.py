"""Copies the driver's log, which Ray keeps in a file that goes with the pod, to places that outlast it."""

import logging
import re
import threading
from pathlib import Path
from typing import BinaryIO

from nrl_api.status import MAX_TAIL_LINES

log = logging.getLogger(__name__)
_CHUNK = 2**20
_TAIL_BYTES = 2**14
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class LogCopy:
    def __init__(self, source: Path, target: Path, echo: BinaryIO) -> None:
        self._source, self._target, self._echo = source, target, echo
        self._echoed = self._saved()
        self._failing = False
        self._lock = threading.Lock()

    def catch_up(self) -> None:
        """The target's size says how far the copy has come, so a restart loses nothing and repeats nothing."""
        with self._lock:
            while data := self._read(self._echoed, _CHUNK):
                self._echo.write(data)
                self._echo.flush()
                self._echoed += len(data)
            try:
                while data := self._read(self._saved(), _CHUNK):
                    self._target.parent.mkdir(parents=True, exist_ok=True)
                    with self._target.open("ab") as file:
                        file.write(data)
                self._failing = False
            except OSError as error:
                if not self._failing:
                    log.warning("Cannot save the log, and will keep trying: %s", error)
                self._failing = True

    def tail(self) -> list[str]:
        start = max(0, self._echoed - _TAIL_BYTES)
        lines = self._read(start, _TAIL_BYTES).decode(errors="replace").splitlines()
        whole = lines[1:] if start and len(lines) > 1 else lines
        return [_UNPRINTABLE.sub("", line) for line in whole if line.strip()][-MAX_TAIL_LINES:]

    def _saved(self) -> int:
        try:
            return self._target.stat().st_size
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return 0

    def _read(self, offset: int, size: int) -> bytes:
        try:
            with self._source.open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except FileNotFoundError:
            return b""
