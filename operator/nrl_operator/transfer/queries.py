"""What the plugin asks of a storage. The answer is worked out in a pod, where many small reads are quick."""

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
from nrl_api.storage import appendable_file, checkpoints, fs
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.transfer import curves, log_index

ResponseT = TypeVar("ResponseT", bound=Record)
_RUN_DIRECTORY = re.compile(r"[a-z][-a-z0-9]*-[0-9a-f]{8}")
_OURS = re.compile(
    r"attempt|logs/attempt-\d+\.log|logs/\.nrl/attempt-\d+\.log.*|code/(git|packages)-[0-9a-f]{16}\.tar\.gz"
)


class Query(Record, Generic[ResponseT]):
    @abstractmethod
    def execute(self, location: Path) -> ResponseT: ...


class Size(Record):
    size: int


class FindSize(Query[Size]):
    def execute(self, location: Path) -> Size:
        return Size(size=AppendableFile(location).size())


class FileListing(Record):
    sizes: dict[str, int]


class ListFiles(Query[FileListing]):
    def execute(self, location: Path) -> FileListing:
        return FileListing(sizes=appendable_file.sizes_as_read(location, fs.sizes(location)))


class Export(FileListing):
    step: int | None


class FindModel(Query[Export]):
    def execute(self, location: Path) -> Export:
        directory = RunDirectory(location)
        return Export(step=directory.exported_step(), sizes=ListFiles().execute(directory.model).sizes)


class ListedCheckpoint(Record):
    step: int
    size: int | None = None
    reward: float | None = None
    best: bool = False
    damage: str | None = None


class CheckpointListing(Record):
    checkpoints: list[ListedCheckpoint] = Field(description="Newest first.")
    held: int | None = Field(default=None, description="The step that `hold` came to.")


class ListCheckpoints(Query[CheckpointListing]):
    best: Best
    hold: str | None = Field(default=None, description="A step, `latest` or `best`, which pruning then spares.")

    def execute(self, location: Path) -> CheckpointListing:
        shelf = RunDirectory(location).checkpoints
        held = shelf.hold(self.hold, self.best) if self.hold else None
        found = shelf.scan()
        best = checkpoints.best(
            [each for each in found.values() if isinstance(each, checkpoints.StoredCheckpoint)], self.best
        )
        return CheckpointListing(
            held=held,
            checkpoints=[
                ListedCheckpoint(
                    step=step,
                    size=sum(size for _, size, _ in fs.walk(shelf.folder(step))),
                    reward=None if isinstance(each, str) else each.manifest.metrics.get("reward"),
                    best=each is best,
                    damage=each if isinstance(each, str) else None,
                )
                for step, each in found.items()
            ],
        )


class Samples(Record):
    span: tuple[int, int] | None = Field(description="The first and the last step that have any.")
    step: int | None = None
    lines: list[str] = Field(default_factory=list)


class ReadSamples(Query[Samples]):
    step: int | None = Field(description="None: the newest.")

    def execute(self, location: Path) -> Samples:
        names = (re.fullmatch(r"step-([1-9]\d*)\.jsonl", name) for name in fs.names(location / "samples"))
        steps = sorted(int(name[1]) for name in names if name)
        span = (steps[0], steps[-1]) if steps else None
        for step in reversed(steps) if self.step is None else [self.step]:
            with suppress(FileNotFoundError):
                text = fs.read(location / "samples" / f"step-{step}.jsonl").decode(errors="replace")
                if lines := text.split("\n")[:-1]:  # The newest may be half written.
                    return Samples(span=span, step=step, lines=lines)
        return Samples(span=span)


class LogWindow(Record):
    attempt: int
    offset: int
    end: int = Field(description="The size of the last attempt's log, when the lines were counted.")
    empty: bool = Field(default=False, description="Whether no line so far is wanted.")


class FindLines(Query[LogWindow]):
    """Where to begin reading the logs of the attempts from `first` to `last`."""

    first: int
    last: int
    role: str | None
    tail: int | None
    seconds: float | None

    def execute(self, location: Path) -> LogWindow:
        directory = RunDirectory(location)
        now = time.time()
        left = self.tail
        end = AppendableFile(directory.log(self.last)).size()
        start: tuple[int, int] | None = None
        for attempt in range(self.last, self.first - 1, -1):
            if left == 0:
                break
            log = directory.log(attempt)
            size = end if attempt == self.last else AppendableFile(log).size()
            floor = 0 if self.seconds is None else log_index.offset_at(log, size, now - self.seconds)
            if left is None:
                start = (attempt, floor) if floor < size else start
                continue
            for offset, line in log_index.lines_backwards(log, size):
                if offset < floor or not left:
                    break
                if offset < size and self.role in (None, log_index.role_of(line)):
                    start = (attempt, offset)
                    left = left - 1
        if start:
            return LogWindow(attempt=start[0], offset=start[1], end=end)
        unfinished, _ = next(log_index.lines_backwards(directory.log(self.last), end))  # Not from a line's middle.
        return LogWindow(attempt=self.last, offset=unfinished, end=end, empty=True)


class Tail(Record):
    text: str
    whole: bool


class ReadTail(Query[Tail]):
    """The last whole lines of an attempt's log, within `size` bytes."""

    attempt: int
    size: int

    def execute(self, location: Path) -> Tail:
        log = AppendableFile(RunDirectory(location).log(self.attempt))
        end = log.size()
        start = max(0, end - self.size)
        data = log.read(start, end - start)
        return Tail(text=((start and data.partition(b"\n")[2]) or data).decode(errors="replace"), whole=not start)


class RunCurves(Record):
    metrics: curves.Curves
    evaluations: curves.Curves


class ReadCurves(Query[RunCurves]):
    def execute(self, location: Path) -> RunCurves:
        directory = RunDirectory(location)
        return RunCurves(
            metrics=curves.read(directory.metrics_file), evaluations=curves.read(directory.evaluations_file)
        )


class RunFolder(Record):
    name: str
    size: int
    idle_seconds: float = Field(description="Since a file in it was last written.")
    cluster_id: str | None = Field(default=None, description="Of the cluster that ran it, if its record says.")


class RunFolders(Record):
    folders: list[RunFolder]


class ListRuns(Query[RunFolders]):
    """Only folders that are named as the operator names them, and hold what it writes. A date looks like a UID."""

    def execute(self, location: Path) -> RunFolders:
        found = []
        for name in sorted(filter(_RUN_DIRECTORY.fullmatch, fs.names(location))):
            files = [] if (location / name).is_symlink() else list(fs.walk(location / name))
            if any(_OURS.fullmatch(file) for file, _, _ in files):
                idle = time.time() - max(written for _, _, written in files)
                size = sum(file.size for file in files)
                found.append(
                    RunFolder(name=name, size=size, idle_seconds=idle, cluster_id=_cluster_id(location / name))
                )
        return RunFolders(folders=found)


def _cluster_id(folder: Path) -> str | None:
    try:
        record = RunDirectory(folder).record()
    except UserError:
        return None
    return record.cluster_id if record else None


_KINDS: list[type[Query[Any]]] = [
    *(FindSize, ListFiles, FindModel, ListCheckpoints, ReadSamples),
    *(FindLines, ReadTail, ReadCurves, ListRuns),
]


def serialize_query(question: Query[Any]) -> str:
    return f"{type(question).__name__} {question.model_dump_json(by_alias=True)}"


def execute(location: Path, words: str) -> str:
    name, _, fields = words.partition(" ")
    question = {kind.__name__: kind for kind in _KINDS}[name].model_validate_json(fields)
    return str(question.execute(location).model_dump_json())
