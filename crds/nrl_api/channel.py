"""A folder through which one attempt's trainer and its watcher talk: events go out, and requests come in.

Files rather than the log, because model output and user code can print anything.
"""

import threading
import time
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from nrl_api import places
from nrl_api.events import EVENT, Event, Summary


class Channel:
    def __init__(self, folder: Path, attempt: int) -> None:
        self.events_file = folder / f"events-{attempt}.jsonl"
        self.stop_file = folder / f"stop-{attempt}"
        self._save = folder / f"save-{attempt}"
        self.pulse_file = folder / f"pulse-{attempt}"
        self.verdict = folder / "verdict"  # A preflight's summary. It has no watcher to read its events.
        self._offset = 0
        self._summary = Summary()
        self._reading = threading.Lock()

    def send(self, event: Event) -> None:
        with self.events_file.open("ab") as file:
            file.write(event.model_dump_json(by_alias=True).encode() + b"\n")

    def summary(self) -> Summary:
        if not self.events_file.exists():
            return self._summary
        with self._reading, self.events_file.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                try:
                    self._summary = self._summary.after(EVENT.validate_json(line))
                except ValidationError:
                    continue  # A trainer image may be newer than the reporter, and know more events.
        return self._summary

    def pulse(self) -> None:
        """Says that the trainer still watches itself."""
        self.pulse_file.touch()

    def silent_seconds(self) -> int:
        with suppress(FileNotFoundError):
            return int(time.time() - self.pulse_file.stat().st_mtime)
        return 0

    def request_stop(self) -> None:
        self.stop_file.touch()

    @property
    def stop_requested(self) -> bool:
        return self.stop_file.exists()

    def request_save(self, request: str) -> None:
        places.replace(self._save, request.encode())

    @property
    def save_request(self) -> str | None:
        """The newest, whether answered or not."""
        return self._save.read_text(encoding="utf-8") if self._save.exists() else None
