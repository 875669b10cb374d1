"""Copies the driver's log, which Ray keeps in a file that goes with the pod, to places that outlast it."""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path

from nrl_api.redaction.ansi import ANSI_SEQUENCE
from nrl_api.redaction.masking import Mask
from nrl_api.status import MAX_TAIL_LINES
from nrl_api.storage import fs
from nrl_api.storage.appendable_file import AppendableFile
from nrl_operator.logs import LogForwarder
from nrl_operator.transfer import log_index

log = logging.getLogger(__name__)
_CHUNK = 2**23
_TAIL_BYTES = 2**14
_MOST_UNINDEXED = 1000
_PAUSE_SECONDS = 5  # Between writes to an object store, where each makes a segment, and after a failure.
_UNPRINTABLE = re.compile(ANSI_SEQUENCE + r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class LogCopy:
    def __init__(self, source: Path, target: Path, echo: LogForwarder, mask: Mask) -> None:
        self._source = source
        self._echo = echo
        self._mask = mask
        self._target = AppendableFile(target)
        self._index = AppendableFile(log_index.index_of(target))
        self._published = 0
        self._ended = False
        self._echoed: int | None = None
        self._saved = 0
        self._failing = False
        self._pause_until = 0.0
        self._seen = 0
        self._seen_at = 0.0
        self._inherited: int | None = None  # What a reporter before this one has saved, and so is not new.
        self._unindexed: list[tuple[float, int]] = []

    def catch_up(self, *, now: bool = False, scratch: Path | None = None) -> None:
        """The target's size says how far the copy has come, so a restart loses nothing and repeats nothing.

        `now` is for the end of an attempt. `scratch` is a folder with room for a copy of the log.
        """
        size = fs.size(self._source) or 0
        self._ended = now
        self._note_growth(size)
        if (size > self._saved or self._unindexed) and (now or time.monotonic() > self._pause_until):
            self._save()
        with suppress(OSError):  # The node's disk, to which the container's output goes, may be full.
            while data := self._read(self._echoed or 0, _CHUNK):
                self._echo.write(data)
                self._echoed = (self._echoed or 0) + len(data)
        if now and self._published < self._saved:
            with suppress(OSError):  # Its segments hold all of it, and nrl reads those.
                self._target.publish(scratch)
                self._published = self._saved

    def tail(self) -> list[str]:
        start = max(0, (fs.size(self._source) or 0) - _TAIL_BYTES)
        lines = self._read(start, _TAIL_BYTES).decode(errors="replace").splitlines()
        whole = lines[1:] if start and len(lines) > 1 else lines
        return [_UNPRINTABLE.sub("", line) for line in whole if line.strip()][-MAX_TAIL_LINES:]

    def _note_growth(self, size: int) -> None:
        if size > self._seen and abs(time.time() - self._seen_at) >= log_index.GRAIN_SECONDS:
            self._seen_at = time.time()
            self._unindexed.append((self._seen_at, self._seen))
            if len(self._unindexed) > _MOST_UNINDEXED:  # The storage has long been away, so times get coarser.
                del self._unindexed[1::2]
        self._seen = size

    def _save_index(self, inherited: int) -> None:
        """Before the lines, so that a reader who finds them finds their time. It never holds them up."""
        entries = (log_index.entry(seen, max(offset, inherited)) for seen, offset in self._unindexed)
        if data := b"".join(entries):
            with suppress(OSError):
                self._index.append(data)
                self._unindexed.clear()

    def _save(self) -> None:
        try:
            self._target.prepare_to_write()
            self._saved = self._target.size()
            self._echoed = self._saved if self._echoed is None else self._echoed
            self._inherited = self._saved if self._inherited is None else self._inherited
            self._save_index(self._inherited)
            while data := self._read(self._saved, _CHUNK):
                self._target.append(data)
                self._saved += len(data)
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("Cannot save the log, and will keep trying: %s", error)
            self._failing = True
        if self._failing or not fs.on_disk(self._target.path):
            self._pause_until = time.monotonic() + _PAUSE_SECONDS

    def _read(self, offset: int, size: int) -> bytes:
        """Masked, and without an end that the next write could make a secret of."""
        before = min(offset, self._mask.max_secret_bytes)
        try:
            with self._source.open("rb") as file:
                file.seek(offset - before)
                data = file.read(before + size + self._mask.max_secret_bytes)
        except FileNotFoundError:
            return b""
        sure = len(data) - (0 if self._ended else self._mask.undecided(data))
        return self._mask.data(data)[before : min(sure, before + size)]
