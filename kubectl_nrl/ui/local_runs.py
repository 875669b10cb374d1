"""Runs in folders of this machine: those that train here, and any run directory that was copied or mounted."""

import secrets
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from kubectl_nrl.local import attempts as local_attempts
from kubectl_nrl.local.attempts import LocalAttempt
from kubectl_nrl.output import terminal
from kubectl_nrl.ui.command import VerbProcess
from kubectl_nrl.ui.run_view import RunAction, RunView
from nrl_api.errors import UserError
from nrl_api.protocol import known_faults
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptSummary
from nrl_api.protocol.progress import progress_of
from nrl_api.schema.base import Json
from nrl_api.status import MAX_ATTEMPTS, MAX_LAST_LINES, MAX_PROBLEMS, Attempt, Phase, Status
from nrl_api.storage import fs
from nrl_api.storage.records import RunRecord
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.transfer import curves
from nrl_operator.transfer.queries import Query, ResponseT

_DEPTH = 2  # A sweep has its runs one deeper.
_PHASES = {"Succeeded": Phase.SUCCEEDED, "Failed": Phase.FAILED, "Stopped": Phase.SUSPENDED}


class LocalRuns:
    def __init__(self, home: Path) -> None:
        self.home = home
        self._launches: dict[Path, tuple[VerbProcess, Callable[[], object]]] = {}  # Each with the way to repeat it.
        self._channels: dict[Path, Channel] = {}  # They remember how far they have read.

    def all(self) -> list[RunView]:
        found = []
        for folder in _run_folders(self.home, _DEPTH):
            try:
                found.append(self.one(str(folder)))
            except (UserError, OSError) as error:
                found.append(LocalRun(str(folder), {"name": folder.name}, {}, Status(message=str(error)), None))
        return found

    def one(self, key: str) -> RunView:
        directory = RunDirectory(Path(key))
        if not is_run(directory.path):
            raise UserError(f"{key} is no run directory; choose the folder that holds logs/ and metrics.jsonl")
        record = directory.record()
        notes = local_attempts.read_all(directory)
        attempts = _attempts(directory, record, notes)
        note = notes.get(attempts[-1].number) if attempts else None
        if channel := note.live_channel() if note else None:
            channel = self._channels.setdefault(channel.events_file, channel)
        status = _live(directory, channel) if channel else _at_rest(directory, record, note)
        command, again = self._launches.get(directory.path, (None, None))
        return LocalRun(
            key=key,
            metadata={"name": record.name if record else directory.path.name},
            spec=record.spec if record else {},
            status=status.model_copy(update={"attempts": attempts, "run_directory": key}),
            created_at=attempts[0].started_at if attempts else None,
            channel=channel,
            again=None if command and command.running else again,
        )

    def launch(self, name: str, manifest: str, folder: Path) -> tuple[str, list[str]]:
        """Returns once its attempt has begun, with its key and what `launch` had to remark."""
        directory = RunDirectory(self.home / name)
        command = VerbProcess(
            "launch", "--local", f"--output={directory.path}", manifest=manifest, folder=folder, quiet=True
        )
        while command.process.pid not in (each.pid for each in local_attempts.read_all(directory).values()):
            if not command.running:
                command.finish()
                break
            time.sleep(0.1)
        self._launches[directory.path] = command, partial(self.launch, name, manifest, folder)
        return str(directory.path), command.notes

    def close(self) -> None:
        for path, (command, _) in self._launches.items():
            if command.running:
                terminal.note(f"{path} goes on training. Stop it from a new page, or with: kill {command.process.pid}")


@dataclass(frozen=True)
class LocalRun(RunView):
    channel: Channel | None = None
    again: Callable[[], object] | None = None  # Only its launcher has the manifest: the record lacks secrets.

    @property
    def has_files(self) -> bool:
        return True

    @property
    def version(self) -> Hashable:
        directory = RunDirectory(Path(self.key))
        sizes = map(fs.size, (directory.metrics_file, directory.evaluations_file))
        return super().version, *sizes, *fs.names(directory.path / "checkpoints")

    def ask(self, question: Query[ResponseT]) -> ResponseT:
        return question.execute(Path(self.key))

    def actions(self) -> dict[RunAction, Callable[[], object]]:
        found: dict[RunAction, Callable[[], object]] = {}
        if self.channel and not self.channel.stop_requested:
            found["Stop"] = self.channel.request_stop
        if self.channel and self.saves_on_request:
            found["Checkpoint"] = partial(self.channel.request_save, secrets.token_hex(8))
        if self.again and not self.channel and self.phase is not Phase.SUCCEEDED:
            found["Resume"] = self.again
        return found


def is_run(folder: Path) -> bool:
    """A project's manifest may be named run.yaml too."""
    signs = ("logs/attempt-1.json", "logs/attempt-1.log", "metrics.jsonl", "evaluations.jsonl")
    return any(fs.size(folder / sign) is not None for sign in signs)


def _run_folders(folder: Path, depth: int) -> Iterator[Path]:
    try:
        below = [] if (found := is_run(folder)) or not depth else sorted(fs.names(folder))
    except OSError:  # Such as lost+found.
        return
    if found:
        yield folder
    for name in below:
        yield from _run_folders(folder / name, depth - 1)


def _attempts(directory: RunDirectory, record: RunRecord | None, notes: dict[int, LocalAttempt]) -> list[Attempt]:
    """Of one that ran on a cluster, the directory knows only where it began."""
    began = {each.attempt: each.step for each in record.history} if record else {}
    found = []
    for number in sorted({*began, *notes, directory.next_attempt() - 1} - {0})[-MAX_ATTEMPTS:]:
        known: Json = {"number": number, "cluster": number, "spec_hash": "", "resumed_from": began.get(number)}
        if note := notes.get(number):
            known |= dict(note.summary.ended or ()) | {"started_at": note.started_at, "ended_at": note.ended_at}
        else:
            known["started_at"] = datetime.fromtimestamp(directory.path.stat().st_mtime, UTC)
        found.append(Attempt.model_validate(known | {"last_lines": known.get("last_lines", [])[-MAX_LAST_LINES:]}))
    return found


def _status(summary: AttemptSummary, phase: Phase | None) -> Status:
    known = known_faults.by_name(summary.ended.signature if summary.ended else None)
    return Status(
        phase=phase,
        message=summary.ended.message if summary.ended else summary.message,
        problems=summary.ended.problems[:MAX_PROBLEMS]
        if summary.ended
        else list(filter(None, summary.concerns.values())),
        diagnosis=known.diagnosis if known else None,
        progress=summary.progress,
        checkpoints=summary.checkpoints or [],
        save_answer=summary.save_answer,
    )


def _live(directory: RunDirectory, channel: Channel) -> Status:
    summary = channel.summary()
    phase = Phase.RUNNING if summary.running or summary.progress else Phase.STARTING
    return _status(_with_progress(directory, summary), Phase.SUSPENDING if channel.stop_requested else phase)


def _at_rest(directory: RunDirectory, record: RunRecord | None, note: LocalAttempt | None) -> Status:
    summary = _with_progress(directory, note.summary if note else AttemptSummary())
    if summary.ended:
        return _status(summary, _PHASES[summary.ended.outcome])
    if not note and record and summary.progress and record.exported_step == summary.progress.step:
        phase = Phase.SUCCEEDED
        message = f"The model of step {record.exported_step} is in {directory.model}"
    else:
        phase = None
        message = "It has noted no end: it was killed, or it ran elsewhere"
    return _status(summary.model_copy(update={"message": message}), phase)


def _with_progress(directory: RunDirectory, summary: AttemptSummary) -> AttemptSummary:
    """From the files, if the attempt has told of none."""
    if summary.progress or not (last := curves.last_row(directory.metrics_file)):
        return summary
    return summary.model_copy(update={"progress": progress_of(int(last["step"]), None, [last], 0)})
