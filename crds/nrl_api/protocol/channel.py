"""A folder through which one attempt's trainer and its watcher talk: events go out, and requests come in.

Files rather than the log, because model output and user code can print anything.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from nrl_api.protocol.events import EVENT, AttemptSummary, Event, WarningRaised
from nrl_api.storage import fs


class Channel:
    def __init__(self, folder: Path, attempt: int) -> None:
        self._attempt = attempt
        self.events_file = folder / f"events-{attempt}.jsonl"
        self.stop_file = folder / f"stop-{attempt}"
        self._save = folder / f"save-{attempt}"
        self.heartbeat_file = folder / f"pulse-{attempt}"
        self.result_file = folder / "verdict"  # A preflight's summary. It has no watcher to read its events.
        self._offset = 0
        self._summary = AttemptSummary()
        self._reading = threading.Lock()
        self._sending = threading.RLock()
        self._unsent: dict[str, bytes] = {}  # By subject, since an event outdates those before it on the same.
        self._is_torn = False

    def send(self, event: Event) -> None:
        """On a full disk the event waits for the next one, or for the next pulse."""
        subject = event.concern if isinstance(event, WarningRaised) else event.kind
        with self._sending:
            self._unsent.pop(subject, None)
            self._unsent[subject] = event.model_dump_json(by_alias=True).encode() + b"\n"
            self._write_unsent()

    def has_begun(self) -> bool:
        """Whether it trains, or its program runs. This takes no lock, so a signal's handler may ask."""
        reader = Channel(self.events_file.parent, self._attempt)
        return any(summary.running or summary.progress for summary in reader._summaries())

    def summary(self) -> AttemptSummary:
        with self._reading:
            for summary in self._summaries():
                self._summary = summary
        return self._summary

    def heartbeat(self) -> None:
        """Says that the trainer still watches itself."""
        with self._sending:
            self._write_unsent()
        with suppress(OSError):
            self.heartbeat_file.touch()

    def silent_seconds(self) -> int:
        with suppress(FileNotFoundError):
            return int(time.time() - self.heartbeat_file.stat().st_mtime)
        return 0

    def request_stop(self) -> None:
        self.stop_file.touch()

    @property
    def stop_requested(self) -> bool:
        return self.stop_file.exists()

    def request_save(self, request: str) -> None:
        fs.replace(self._save, request.encode())

    @property
    def save_request(self) -> str | None:
        """The newest, whether answered or not."""
        return self._save.read_text(encoding="utf-8") if self._save.exists() else None

    def _summaries(self) -> Iterator[AttemptSummary]:
        """The summary after each event that is new."""
        if not self.events_file.exists():
            return
        summary = self._summary
        with self.events_file.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                try:
                    summary = summary.after(EVENT.validate_json(line))
                except ValidationError:
                    continue  # A full disk has cut it short, or the trainer is newer than we are and knows more events.
                yield summary

    def _write_unsent(self) -> None:
        if not self._unsent:
            return
        try:
            with self.events_file.open("ab") as file:
                file.write(b"".join([b"\n" if self._is_torn else b"", *self._unsent.values()]))
        except OSError:
            self._is_torn = True
        else:
            self._is_torn = False
            self._unsent.clear()
