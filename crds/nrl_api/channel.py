"""A folder through which the trainer and its watcher talk: events go out, and a request to stop comes in.

Files rather than the log, because model output and user code can print anything.
"""

from pathlib import Path

from pydantic import ValidationError

from nrl_api.events import EVENT, Event, Summary


class Channel:
    def __init__(self, folder: Path) -> None:
        self._events = folder / "events.jsonl"
        self._stop = folder / "stop"
        self.verdict = folder / "verdict"  # Why a preflight failed. It has no watcher to read its events.
        self._offset = 0
        self._summary = Summary()

    def send(self, event: Event) -> None:
        with self._events.open("ab") as file:
            file.write(event.model_dump_json(by_alias=True).encode() + b"\n")

    def summary(self) -> Summary:
        if not self._events.exists():
            return self._summary
        with self._events.open("rb") as file:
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

    def request_stop(self) -> None:
        self._stop.touch()

    @property
    def stop_requested(self) -> bool:
        return self._stop.exists()
