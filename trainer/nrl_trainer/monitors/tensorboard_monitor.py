"""The monitor for TensorBoard.

Each attempt writes the event file anew, without the steps that it lost. An object cannot be appended to, so in an
object store the events go into a series of small files.
"""

import io
import struct
import time
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

from nrl_api.schema import yaml_text
from nrl_api.status import Outcome
from nrl_api.storage import fs
from nrl_api.storage.ownership import OwnedFiles
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.monitors.protocol import MetricsPoint, MonitoredRun

_PREFIX = "events.out.tfevents."
_SEGMENT_BYTES = 2**16
_RECORD_HEADER = struct.Struct("<QI")  # A record's length, and a checksum of that. Another follows its data.


class TensorBoardMonitor:
    """A `Monitor` that writes event files into the run directory."""

    def __init__(self, run_info: MonitoredRun) -> None:
        self._directory = RunDirectory(run_info.directory)
        self._attempt = run_info.attempt
        self._directory.require_not_superseded(self._attempt)
        root = self._directory.path / "tensorboard"
        owned = OwnedFiles(self._directory.path)
        pattern = f"*{_PREFIX}*.{'[0-9]' * 6}.{run_info.name}"  # Users' own writers name their files otherwise.
        owned.claim(root, [pattern])
        fs.clear_temporary_files(root, f"**/{pattern}")
        old_files = [root / name for name in owned.files(root) if fnmatchcase(name, pattern)]
        # The history has the values, but not the times at which they came.
        self._first_times = {
            (event.step, tag): event.wall_time for file in old_files for event, tag in _first_tags(fs.read(file))
        }
        self._resumed_step = run_info.step
        # TensorBoard names a run by its folder.
        self._folder = root / (run_info.project or "")
        self._name = run_info.name
        self._file = self._new_file()
        self._contents = _records(_opening_events(run_info))
        self._directory.require_not_superseded(self._attempt)
        fs.replace(self._file, self._contents)
        for file in old_files:
            fs.remove(file)

    def send(self, points: list[MetricsPoint]) -> None:
        self._directory.require_not_superseded(self._attempt)
        records = _records(self._event(point) for point in points if point.metrics)
        if fs.on_disk(self._file):
            fs.append(self._file, records)
            return
        if len(self._contents) >= _SEGMENT_BYTES:
            self._file = self._new_file()
            self._contents = b""
        self._contents += records
        fs.replace(self._file, self._contents)

    def close(self, outcome: Outcome) -> None:
        fs.flush(self._file)

    def _new_file(self) -> Path:
        """Returns a path with the time in it, since a running TensorBoard goes on only to names that sort later."""
        return self._folder / f"{_PREFIX}{time.time():.6f}.{self._name}"

    def _event(self, point: MetricsPoint) -> Event:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in point.metrics.items()]
        first_time = self._first_times.get((point.step, values[0].tag)) if point.step <= self._resumed_step else None
        return Event(step=point.step, wall_time=first_time or point.time, summary=Summary(value=values))


def _opening_events(run_info: MonitoredRun) -> list[Event]:
    """Returns the first events of a file. START makes a running TensorBoard forget what it read in the last one."""
    code_block = "".join(f"    {line}\n" for line in yaml_text.dump(run_info.spec).splitlines())
    spec = Summary.Value(
        tag="spec",
        metadata=SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text")),
        tensor=TensorProto(dtype="DT_STRING", string_val=[code_block.encode()]),
    )
    return [
        Event(wall_time=time.time(), file_version="brain.Event:2"),
        Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START)),
        Event(wall_time=time.time(), summary=Summary(value=[spec])),
    ]


def _records(events: Iterable[Event]) -> bytes:
    stream = io.BytesIO()
    for event in events:
        RecordWriter(stream).write(event.SerializeToString())
    return stream.getvalue()


def _first_tags(data: bytes) -> Iterator[tuple[Event, str]]:
    """Yields each summary event with its first tag, up to a record that a crash has cut short.

    TensorBoard's own readers take only its own kinds of path.
    """
    offset = 0
    while offset + _RECORD_HEADER.size <= len(data):
        start = offset + _RECORD_HEADER.size
        end = start + _RECORD_HEADER.unpack_from(data, offset)[0]
        try:
            event = Event.FromString(data[start:end])
        except DecodeError:
            return
        if event.summary.value:
            yield event, event.summary.value[0].tag
        offset = end + 4
