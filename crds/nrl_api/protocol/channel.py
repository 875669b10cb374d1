"""A folder through which one attempt's trainer talks with its watcher, which is the reporter or a local launch.

    trainer ── events-N.jsonl, pulse-N (the heartbeat) ──▶ watcher
    trainer ◀── stop-N, save-N (requests) ──────────────── watcher

Two more files hold the messages of `sandbox_pods.py`.
They use files rather than the log, because model output and user code can print anything.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from nrl_api.protocol.events import EVENT, AttemptSummary, Event, WarningRaised
from nrl_api.protocol.sandbox_pods import MessageFile, SandboxDemand, SandboxRoster
from nrl_api.storage import fs


class Channel:
    """Either end of one attempt's channel. Any thread may use it."""

    def __init__(self, folder: Path, attempt: int) -> None:
        self._attempt = attempt
        self.events_file = folder / f"events-{attempt}.jsonl"
        self.stop_file = folder / f"stop-{attempt}"
        self._save_file = folder / f"save-{attempt}"
        self.heartbeat_file = folder / f"pulse-{attempt}"
        self.result_file = folder / "verdict"  # The summary of a preflight, which has no watcher to read its events.
        self.sandbox_roster = MessageFile(folder / f"sandbox-roster-{attempt}", SandboxRoster)
        self.sandbox_demand = MessageFile(folder / f"sandbox-demand-{attempt}", SandboxDemand)
        self._offset = 0
        self._summary = AttemptSummary()
        self._read_lock = threading.Lock()
        self._send_lock = threading.RLock()
        self._unsent: dict[str, bytes] = {}  # By subject, since an event outdates those before it on the same.
        self._last_write_failed = False

    def send(self, event: Event) -> None:
        """Appends an event. On a full disk it waits for the next event or heartbeat."""
        subject = event.concern if isinstance(event, WarningRaised) else event.kind
        with self._send_lock:
            self._unsent.pop(subject, None)
            self._unsent[subject] = event.model_dump_json(by_alias=True).encode() + b"\n"
            self._write_unsent()

    def has_begun(self) -> bool:
        """Whether the attempt trains, or its program runs. It takes no lock, so a signal handler may call it."""
        reader = Channel(self.events_file.parent, self._attempt)
        return any(summary.running or summary.progress for summary in reader._read_new_events())

    def summary(self) -> AttemptSummary:
        """Returns what all events so far add up to."""
        with self._read_lock:
            for summary in self._read_new_events():
                self._summary = summary
        return self._summary

    def heartbeat(self) -> None:
        """Shows that the trainer's watchdog is alive, and retries the events that could not be written."""
        with self._send_lock:
            self._write_unsent()
        with suppress(OSError):
            self.heartbeat_file.touch()

    def silent_seconds(self) -> int:
        """Returns the time since the last heartbeat, or 0 before the first."""
        with suppress(FileNotFoundError):
            return int(time.time() - self.heartbeat_file.stat().st_mtime)
        return 0

    def request_stop(self) -> None:
        self.stop_file.touch()

    @property
    def stop_requested(self) -> bool:
        return self.stop_file.exists()

    def request_save(self, request: str) -> None:
        fs.replace(self._save_file, request.encode())

    @property
    def save_request(self) -> str | None:
        """The newest request for a checkpoint, whether it has been served or not."""
        return self._save_file.read_text(encoding="utf-8") if self._save_file.exists() else None

    def _read_new_events(self) -> Iterator[AttemptSummary]:
        """Yields the summary after each event that has not been read yet."""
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
        separator = b"\n" if self._last_write_failed else b""  # That write may have left half a line.
        try:
            with self.events_file.open("ab") as file:
                file.write(separator + b"".join(self._unsent.values()))
        except OSError:
            self._last_write_failed = True
        else:
            self._last_write_failed = False
            self._unsent.clear()
