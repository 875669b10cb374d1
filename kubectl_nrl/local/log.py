"""The log of a local attempt. Writing to it never fails, since the writer is the only reader of the run's output."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from nrl_api.storage.appendable_file import AppendableFile

_FLUSH_SECONDS = 0.1
_BATCH_BYTES = 2**20
_MAX_UNSAVED_BYTES = 2**24


class LocalLog:
    """Buffers an attempt's output, and appends it to the log file from a thread.

    Output waits in memory while the disk is full. What does not fit there either is dropped, and counted in the log.
    """

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.file = AppendableFile(path)
        self._warn = warn
        self._unsaved = bytearray()
        self._dropped_bytes = 0
        self._failing = False
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._flush_periodically, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.flush()

    def write(self, data: bytes) -> None:
        with self._lock:
            if self._dropped_bytes or (self._failing and len(self._unsaved) > _MAX_UNSAVED_BYTES):
                self._dropped_bytes += len(data)
            else:
                self._unsaved += data
        if len(self._unsaved) > _BATCH_BYTES and not self._failing:
            self.flush()

    def flush(self) -> None:
        """Appends the buffer to the file. If that fails, it warns once and keeps the buffer."""
        with self._lock:
            try:
                if self._unsaved:
                    self.file.append(bytes(self._unsaved) + self._gap_marker())
            except OSError as error:
                if not self._failing:
                    self._warn(f"warning: cannot write {self.file.path}, and will keep trying: {error}")
                self._failing = True
            else:
                self._unsaved.clear()
                self._dropped_bytes = 0
                self._failing = False

    def _gap_marker(self) -> bytes:
        if not self._dropped_bytes:
            return b""
        return f"[nrl: {self._dropped_bytes} bytes are missing here, since the log could not be written]\n".encode()

    def _flush_periodically(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            self.flush()
