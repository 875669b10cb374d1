"""The queries that the plugin makes of a storage. They are executed in a pod, where many small reads are quick.

A query travels as its class's name and its fields in JSON, and its response as JSON.
"""

import re
import time
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import Field

from nrl_api.errors import UserError
from nrl_api.schema.base import Record
from nrl_api.spec.recovery import Best
from nrl_api.status import Status
from nrl_api.storage import appendable_file, checkpoints, fs
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.records import RunRecord
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.transfer import curves, log_index, run_description
from nrl_operator.transfer.file_tail import read_tail
from nrl_operator.transfer.rollout_search import FoundRollouts, RolloutFilter, search

ResponseT = TypeVar("ResponseT", bound=Record)
RUN_DIRECTORY_NAME = re.compile(r"[a-z][-a-z0-9]*-[0-9a-f]{8}")
_FILE_THAT_NRL_WRITES = re.compile(
    r"attempt|logs/attempt-\d+\.log|logs/\.nrl/attempt-\d+\.log.*|code/(git|packages)-[0-9a-f]{16}\.tar\.gz"
)
_SAMPLES_FILE = re.compile(r"step-([1-9]\d*)\.jsonl")


class Query(Record, Generic[ResponseT]):
    """A query about one location. The plugin reads the response's type from the annotation of `execute`."""

    @abstractmethod
    def execute(self, location: Path) -> ResponseT: ...


class FileSize(Record):
    """A file's size in bytes."""

    size: int


class FindSize(Query[FileSize]):
    """Asks for the size of a file, which may still be growing."""

    def execute(self, location: Path) -> FileSize:
        return FileSize(size=AppendableFile(location).size())


class FileListing(Record):
    """The size of each file under a folder, by its relative path."""

    sizes: dict[str, int]


class ListFiles(Query[FileListing]):
    """Asks for all files under a folder."""

    def execute(self, location: Path) -> FileListing:
        return FileListing(sizes=appendable_file.sizes_as_read(location, fs.sizes(location)))


class ExportListing(FileListing):
    """The files of a run's exported model, and the step that they hold."""

    step: int | None


class FindModel(Query[ExportListing]):
    """Asks a run directory for its exported model."""

    def execute(self, location: Path) -> ExportListing:
        directory = RunDirectory(location)
        return ExportListing(step=directory.exported_step(), sizes=ListFiles().execute(directory.model).sizes)


class ListedCheckpoint(Record):
    """One checkpoint of a run."""

    step: int
    size: int | None = None
    reward: float | None = None
    score: float | None = None  # The value of the metric that makes a checkpoint the best.
    best: bool = False
    damage: str | None = None  # Why it cannot be used.


class CheckpointListing(Record):
    """A run's checkpoints, complete or not."""

    checkpoints: list[ListedCheckpoint] = Field(description="Newest first.")
    held: int | None = Field(default=None, description="The step that `hold` came to.")


class ListCheckpoints(Query[CheckpointListing]):
    """Asks a run directory for its checkpoints, and may keep one from being pruned meanwhile."""

    best: Best
    hold: str | None = Field(default=None, description="A step, `latest` or `best`, which pruning then spares.")

    def execute(self, location: Path) -> CheckpointListing:
        store = RunDirectory(location).checkpoints
        held = store.hold(self.hold, self.best) if self.hold else None
        by_step = store.scan()  # Each is a checkpoint, or else a description of its damage.
        complete = [stored for stored in by_step.values() if not isinstance(stored, str)]
        best = checkpoints.best(complete, self.best)
        listed = []
        for step, stored in by_step.items():
            size = sum(file.size for file in fs.walk(store.folder(step)))
            if isinstance(stored, str):
                listed.append(ListedCheckpoint(step=step, size=size, damage=stored))
            else:
                reward = stored.manifest.metrics.get("reward")
                score = stored.manifest.metrics.get(self.best.metric)
                listed.append(ListedCheckpoint(step=step, size=size, reward=reward, score=score, best=stored is best))
        return CheckpointListing(checkpoints=listed, held=held)


class Samples(Record):
    """The sampled completions of one step, as JSON lines."""

    span: tuple[int, int] | None = Field(description="The first and the last step that have any.")
    step: int | None = None
    lines: list[str] = Field(default_factory=list)


class ReadSamples(Query[Samples]):
    """Asks a run directory for the sampled completions of a step."""

    step: int | None = Field(description="None: the newest.")

    def execute(self, location: Path) -> Samples:
        folder = location / "samples"
        steps = sorted(int(match[1]) for name in fs.names(folder) if (match := _SAMPLES_FILE.fullmatch(name)))
        span = (steps[0], steps[-1]) if steps else None
        candidates = steps[::-1] if self.step is None else [self.step]
        for step in candidates:
            with suppress(FileNotFoundError):
                text = fs.read(folder / f"step-{step}.jsonl").decode(errors="replace")
                if lines := text.split("\n")[:-1]:  # The newest may be half written.
                    return Samples(span=span, step=step, lines=lines)
        return Samples(span=span)


class FindRollouts(Query[FoundRollouts]):
    """Asks a run directory for stored completions."""

    wanted: RolloutFilter

    def execute(self, location: Path) -> FoundRollouts:
        return search(RunDirectory(location).rollouts, self.wanted)


class LogWindow(Record):
    """Where in which attempt's log to begin reading."""

    attempt: int
    offset: int
    end: int = Field(description="The size of the last attempt's log, when the lines were counted.")
    empty: bool = Field(default=False, description="Whether no line so far is wanted.")


class FindLines(Query[LogWindow]):
    """Asks where to begin reading the logs of the attempts from `first` to `last`, as for `--tail` and `--since`."""

    first: int
    last: int
    role: str | None
    tail: int | None  # So many lines of that role, at most.
    seconds: float | None  # No lines that are older.

    def execute(self, location: Path) -> LogWindow:
        directory = RunDirectory(location)
        now = time.time()
        lines_left = self.tail
        end = AppendableFile(directory.log(self.last)).size()
        window = None
        for attempt in range(self.last, self.first - 1, -1):
            if lines_left == 0:
                break
            log = directory.log(attempt)
            size = end if attempt == self.last else AppendableFile(log).size()
            earliest = 0 if self.seconds is None else log_index.offset_at(log, size, now - self.seconds)
            if lines_left is None:
                if earliest < size:
                    window = (attempt, earliest)
                continue
            for offset, line in log_index.lines_backwards(log, size):
                if offset < earliest or not lines_left:
                    break
                if offset < size and self.role in (None, log_index.role_of(line)):
                    window = (attempt, offset)
                    lines_left -= 1
        if window:
            attempt, offset = window
            return LogWindow(attempt=attempt, offset=offset, end=end)
        # Whoever follows the log must not begin in the middle of a line.
        unfinished_line_offset, _ = next(log_index.lines_backwards(directory.log(self.last), end))
        return LogWindow(attempt=self.last, offset=unfinished_line_offset, end=end, empty=True)


class LogTail(Record):
    """The end of a log."""

    text: str
    whole: bool  # Whether that is all of it.


class ReadTail(Query[LogTail]):
    """Asks for the last complete lines of an attempt's log, within `size` bytes."""

    attempt: int
    size: int

    def execute(self, location: Path) -> LogTail:
        data, is_complete = read_tail(RunDirectory(location).log(self.attempt), self.size)
        if not is_complete:  # The first line lacks its beginning, and goes unless it is the only one.
            data = data.partition(b"\n")[2] or data
        return LogTail(text=data.decode(errors="replace"), whole=is_complete)


class RunCurves(Record):
    """The curves of a run's steps and of its evaluations."""

    metrics: curves.Curves
    evaluations: curves.Curves


class ReadCurves(Query[RunCurves]):
    """Asks a run directory for its curves."""

    def execute(self, location: Path) -> RunCurves:
        directory = RunDirectory(location)
        metrics = curves.read(directory.metrics_file)
        evaluations = curves.read(directory.evaluations_file)
        return RunCurves(metrics=metrics, evaluations=evaluations)


class RunDescription(Record):
    """What a run directory says of its run."""

    record: RunRecord | None  # None if no attempt got so far as to write one.
    status: Status


class DescribeRun(Query[RunDescription]):
    """Asks a run directory for its record and a status, which stand in for an RLRun that is gone."""

    with_metrics: bool = False

    def execute(self, location: Path) -> RunDescription:
        directory = RunDirectory(location)
        record = directory.record()
        status = run_description.status_of(directory, record, with_metrics=self.with_metrics)
        return RunDescription(record=record, status=status)


class RunFolder(Record):
    """One run directory, as `prune` sees it."""

    name: str
    size: int
    idle_seconds: float = Field(description="Since a file in it was last written.")
    cluster_id: str | None = Field(default=None, description="Of the cluster that ran it, if its record says.")


class RunFolders(Record):
    """The run directories in a storage."""

    folders: list[RunFolder]


class ListRuns(Query[RunFolders]):
    """Asks for the folders that are named as the operator names run directories, and that hold files of ours.

    The name alone would not do, since a date looks like a UID.
    """

    def execute(self, location: Path) -> RunFolders:
        folders = []
        for name in sorted(filter(RUN_DIRECTORY_NAME.fullmatch, fs.names(location))):
            folder = location / name
            files = [] if folder.is_symlink() else list(fs.walk(folder))
            if any(_FILE_THAT_NRL_WRITES.fullmatch(file.name) for file in files):
                idle_seconds = time.time() - max(file.modified for file in files)
                size = sum(file.size for file in files)
                folders.append(
                    RunFolder(name=name, size=size, idle_seconds=idle_seconds, cluster_id=_cluster_id(folder))
                )
        return RunFolders(folders=folders)


def _cluster_id(folder: Path) -> str | None:
    try:
        record = RunDirectory(folder).record()
    except UserError:
        return None
    return record.cluster_id if record else None


_QUERY_CLASSES: list[type[Query[Any]]] = [
    FindSize,
    ListFiles,
    FindModel,
    ListCheckpoints,
    ReadSamples,
    FindRollouts,
    FindLines,
    ReadTail,
    ReadCurves,
    DescribeRun,
    ListRuns,
]


def serialize_query(query: Query[Any]) -> str:
    """Returns the argument for the verb `ask`."""
    return f"{type(query).__name__} {query.model_dump_json(by_alias=True)}"


def execute_serialized(location: Path, serialized_query: str) -> str:
    """Executes what `serialize_query` has made, and returns the response as JSON."""
    class_name, _, fields = serialized_query.partition(" ")
    classes_by_name = {query_class.__name__: query_class for query_class in _QUERY_CLASSES}
    query = classes_by_name[class_name].model_validate_json(fields)
    return str(query.execute(location).model_dump_json())
