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
_CHUNK_BYTES = 2**23
_TAIL_BYTES = 2**14
_MAX_UNINDEXED = 1000
_PAUSE_SECONDS = 5  # Between writes to an object store, where each makes a segment, and after a failure.
_UNPRINTABLE = re.compile(ANSI_SEQUENCE + r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class LogCopy:
    """Copies one log, with secrets masked, to the run directory and to the container's output.

    Masking keeps the length, so the target's size says how far the copy has come. A restart of the reporter therefore
    loses nothing and repeats nothing.
    """

    def __init__(self, source: Path, target: Path, forwarder: LogForwarder, mask: Mask) -> None:
        self._source = source
        self._forwarder = forwarder
        self._mask = mask
        self._target = AppendableFile(target)
        self._is_final = False
        self._is_failing = False
        self._pause_until = 0.0

        # Offsets into the log.
        self._saved = 0
        self._published = 0
        self._forwarded: int | None = None
        self._inherited: int | None = None  # What a reporter before this one has saved, and so is not new.

        self._index = AppendableFile(log_index.index_of(target))
        self._seen_size = 0
        self._last_entry_at = 0.0
        self._unindexed: list[tuple[float, int]] = []  # When the log was seen to grow, and from which offset.

    def catch_up(self, *, final: bool = False, scratch: Path | None = None) -> None:
        """Copies what is new. `final` is for the end of an attempt, and `scratch` has room for a copy of the log."""
        size = fs.size(self._source) or 0
        self._is_final = final
        self._note_growth(size)
        has_unsaved = size > self._saved or self._unindexed
        if has_unsaved and (final or time.monotonic() > self._pause_until):
            self._save()
        with suppress(OSError):  # The node's disk, to which the container's output goes, may be full.
            while data := self._read(self._forwarded or 0, _CHUNK_BYTES):
                self._forwarder.write(data)
                self._forwarded = (self._forwarded or 0) + len(data)
        if final and self._published < self._saved:
            with suppress(OSError):  # Its segments hold all of it, and nrl reads those.
                self._target.publish(scratch)
                self._published = self._saved

    def tail(self) -> list[str]:
        """Returns the last lines, for the status."""
        start = max(0, (fs.size(self._source) or 0) - _TAIL_BYTES)
        lines = self._read(start, _TAIL_BYTES).decode(errors="replace").splitlines()
        if start and len(lines) > 1:
            del lines[0]  # Its beginning is missing.
        return [_UNPRINTABLE.sub("", line) for line in lines if line.strip()][-MAX_TAIL_LINES:]

    def _note_growth(self, size: int) -> None:
        if size > self._seen_size and abs(time.time() - self._last_entry_at) >= log_index.GRAIN_SECONDS:
            self._last_entry_at = time.time()
            self._unindexed.append((self._last_entry_at, self._seen_size))
            if len(self._unindexed) > _MAX_UNINDEXED:  # The storage has long been away, so times get coarser.
                del self._unindexed[1::2]
        self._seen_size = size

    def _save(self) -> None:
        try:
            self._target.prepare_to_write()
            self._saved = self._target.size()
            if self._forwarded is None:
                self._forwarded = self._saved
            if self._inherited is None:
                self._inherited = self._saved
            self._save_index(self._inherited)  # First, so that a reader who finds the lines finds their time.
            while data := self._read(self._saved, _CHUNK_BYTES):
                self._target.append(data)
                self._saved += len(data)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.warning("Cannot save the log, and will keep trying: %s", error)
            self._is_failing = True
        if self._is_failing or not fs.on_disk(self._target.path):
            self._pause_until = time.monotonic() + _PAUSE_SECONDS

    def _save_index(self, inherited: int) -> None:
        """Appends the new entries to the index. A failure here never holds up the log's lines."""
        entries = (log_index.entry(seen_at, max(offset, inherited)) for seen_at, offset in self._unindexed)
        if data := b"".join(entries):
            with suppress(OSError):
                self._index.append(data)
                self._unindexed.clear()

    def _read(self, offset: int, size: int) -> bytes:
        """Returns that range, masked, and without an end that the next write could turn into a secret."""
        margin = self._mask.max_secret_bytes  # A secret may straddle either end of the range.
        lead = min(offset, margin)
        try:
            with self._source.open("rb") as file:
                file.seek(offset - lead)
                data = file.read(lead + size + margin)
        except FileNotFoundError:
            return b""
        safe_end = len(data) if self._is_final else len(data) - self._mask.undecided(data)
        return self._mask.data(data)[lead : min(safe_end, lead + size)]
