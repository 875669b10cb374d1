"""Logs as text, or as one JSON object a line."""

import json
import logging
from datetime import UTC, datetime
from typing import BinaryIO

from nrl_api.schema.base import Json

FORMAT_VARIABLE = "NRL_LOG_FORMAT"
_LONGEST_LINE = 2**16


def configure(level: str, form: str) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(_JsonFormatter() if form == "json" else text)
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(capture=True)


def about(namespace: str, run: str) -> Json:
    """For a log call's `extra`."""
    return {"namespace": namespace, "run": run}


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"level": record.levelname, "logger": record.name, "message": record.getMessage()}
        fields |= {key: value for key, value in vars(record).items() if key in ("namespace", "run")}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return _line(fields)


class LogForwarder:
    """Passes an attempt's output on to a container's."""

    def __init__(self, target: BinaryIO, fields: Json | None = None) -> None:
        """With `fields`, each line becomes an object that has them too."""
        self._target = target
        self._fields = fields
        self._held = b""

    def write(self, data: bytes) -> None:
        if self._fields is not None:
            *lines, self._held = (self._held + data).split(b"\n")
            if len(self._held) > _LONGEST_LINE:  # A progress bar ends none.
                lines = [*lines, self._held]
                self._held = b""
            objects = (self._fields | {"message": line.decode(errors="replace")} for line in lines)
            data = "".join(f"{_line(each)}\n" for each in objects).encode()
        self._target.write(data)
        self._target.flush()


def _line(fields: Json) -> str:
    return json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds")} | fields)
