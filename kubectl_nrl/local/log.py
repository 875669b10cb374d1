"""The log of a local attempt. Writing to it never fails, since the writer is the only reader of the run's output."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from nrl_api.storage.appendable_file import AppendableFile

_SAVE_SECONDS = 0.1
_BATCH_BYTES = 2**20
_MOST_UNSAVED_BYTES = 2**24


class LocalLog:
    """Output waits in memory while the disk is full. What does not fit there either is counted in the log."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.file = AppendableFile(path)
        self._warn = warn
        self._unsaved = bytearray()
        self._dropped_bytes = 0
        self._failing = False
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_saving, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.save()

    def write(self, data: bytes) -> None:
        with self._lock:
            if self._dropped_bytes or (self._failing and len(self._unsaved) > _MOST_UNSAVED_BYTES):
                self._dropped_bytes += len(data)
            else:
                self._unsaved += data
        if len(self._unsaved) > _BATCH_BYTES and not self._failing:
            self.save()

    def save(self) -> None:
        with self._lock:
            gap = f"[nrl: {self._dropped_bytes} bytes are missing here, since the log could not be written]\n"
            try:
                if self._unsaved:
                    self.file.append(bytes(self._unsaved) + (gap.encode() if self._dropped_bytes else b""))
            except OSError as error:
                if not self._failing:
                    self._warn(f"warning: cannot write {self.file.path}, and will keep trying: {error}")
                self._failing = True
            else:
                self._unsaved.clear()
                self._dropped_bytes = 0
                self._failing = False

    def _keep_saving(self) -> None:
        while not self._closed.wait(_SAVE_SECONDS):
            self.save()
