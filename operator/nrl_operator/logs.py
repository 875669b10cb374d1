"""Logs as text, or as one JSON object a line."""

import json
import logging
from datetime import UTC, datetime
from typing import BinaryIO

from nrl_api.schema.base import Json

FORMAT_VARIABLE = "NRL_LOG_FORMAT"
_MAX_LINE_BYTES = 2**16


def configure(level: str, log_format: str) -> None:
    """Sets up this process's logging. `log_format` is `text` or `json`."""
    handler = logging.StreamHandler()
    text_formatter = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text_formatter)
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(capture=True)


def run_fields(namespace: str, run: str) -> Json:
    """Returns the `extra` for a log call about one run."""
    return {"namespace": namespace, "run": run}


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"level": record.levelname, "logger": record.name, "message": record.getMessage()}
        fields |= {key: value for key, value in vars(record).items() if key in ("namespace", "run")}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return _json_line(fields)


class LogForwarder:
    """Passes an attempt's output on to a container's."""

    def __init__(self, target: BinaryIO, fields: Json | None = None) -> None:
        """With `fields`, each line becomes a JSON object that has them too."""
        self._target = target
        self._fields = fields
        self._partial_line = b""

    def write(self, data: bytes) -> None:
        if self._fields is not None:
            data = self._as_json_lines(data, self._fields)
        self._target.write(data)
        self._target.flush()

    def _as_json_lines(self, data: bytes, fields: Json) -> bytes:
        lines = (self._partial_line + data).split(b"\n")
        self._partial_line = lines.pop()
        if len(self._partial_line) > _MAX_LINE_BYTES:  # A progress bar never ends its line.
            lines.append(self._partial_line)
            self._partial_line = b""
        records = [fields | {"message": line.decode(errors="replace")} for line in lines]
        return "".join(f"{_json_line(record)}\n" for record in records).encode()


def _json_line(fields: Json) -> str:
    return json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds")} | fields)
