"""Reads and controls the runs in this machine's folders: those that train here, and those copied or mounted here."""

import secrets
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kubectl_nrl.local import attempts as local_attempts
from kubectl_nrl.local.attempts import LocalAttempt
from kubectl_nrl.output import terminal
from kubectl_nrl.ui.run_view import RunAction, RunView
from kubectl_nrl.ui.verb_process import VerbProcess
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

_SEARCH_DEPTH = 2  # A sweep has its runs one level deeper than other runs.
_PHASE_BY_OUTCOME = {"Succeeded": Phase.SUCCEEDED, "Failed": Phase.FAILED, "Stopped": Phase.SUSPENDED}


class _Launch(NamedTuple):
    command: VerbProcess
    relaunch: Callable[[], object]


class LocalRuns:
    """The run directories on this machine. New runs go into `folder`, and only those below it are listed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._launches: dict[Path, _Launch] = {}  # By run directory.
        self._channels: dict[Path, Channel] = {}  # They are kept because they remember how far they have read.

    def list_all(self) -> list[RunView]:
        """Returns the runs below the folder. One that cannot be read has the error as its message."""
        runs = []
        for path in _find_run_directories(self.folder, _SEARCH_DEPTH):
            try:
                run = self.get(str(path))
            except (UserError, OSError) as error:
                status = Status(message=str(error))
                run = LocalRun(key=str(path), metadata={"name": path.name}, spec={}, status=status, created_at=None)
            runs.append(run)
        return runs

    def get(self, key: str) -> RunView:
        """Reads the run directory at the path `key`, and gives it a status like that of a run on a cluster."""
        directory = RunDirectory(Path(key))
        if not is_run_directory(directory.path):
            raise UserError(f"{key} is no run directory; choose the folder that holds logs/ and metrics.jsonl")
        record = directory.record()
        attempts_by_number = local_attempts.read_all(directory)
        attempts = _attempt_history(directory, record, attempts_by_number)
        last_attempt = attempts_by_number.get(attempts[-1].number) if attempts else None
        channel = last_attempt.live_channel() if last_attempt else None
        if channel:
            channel = self._channels.setdefault(channel.events_file, channel)
            status = _live_status(directory, channel)
        else:
            status = _inactive_status(directory, record, last_attempt)
        launch = self._launches.get(directory.path)
        return LocalRun(
            key=key,
            metadata={"name": record.name if record else directory.path.name},
            spec=record.spec if record else {},
            status=status.model_copy(update={"attempts": attempts, "run_directory": key}),
            created_at=attempts[0].started_at if attempts else None,
            channel=channel,
            relaunch=launch.relaunch if launch and not launch.command.running else None,
        )

    def launch(self, name: str, manifest: str, folder: Path) -> tuple[str, list[str]]:
        """Starts `launch --local`. Once its attempt has begun, returns the run's key and the notes that it printed."""
        directory = RunDirectory(self.folder / name)
        flags = ["--local", f"--output={directory.path}"]
        command = VerbProcess("launch", *flags, manifest=manifest, folder=folder, quiet=True)
        while not any(attempt.pid == command.process.pid for attempt in local_attempts.read_all(directory).values()):
            if not command.running:
                command.wait()  # This raises its errors.
                break
            time.sleep(0.1)
        self._launches[directory.path] = _Launch(command, partial(self.launch, name, manifest, folder))
        return str(directory.path), command.notes

    def close(self) -> None:
        """Tells the user which runs go on without the web UI."""
        for path, launch in self._launches.items():
            if launch.command.running:
                pid = launch.command.process.pid
                terminal.note(f"{path} goes on training. Stop it from a new web UI, or with: kill {pid}")


@dataclass(frozen=True)
class LocalRun(RunView):
    """A run directory on this machine, as it was last read."""

    channel: Channel | None = None  # It reaches the trainer, while one runs.
    # Only the web UI that launched a run can launch it again, since the directory's record lacks the secrets.
    relaunch: Callable[[], object] | None = None

    @property
    def has_files(self) -> bool:
        return True

    @property
    def version(self) -> Hashable:
        directory = RunDirectory(Path(self.key))
        sizes = (fs.size(directory.metrics_file), fs.size(directory.evaluations_file))
        checkpoint_names = tuple(fs.names(directory.path / "checkpoints"))
        return super().version, sizes, checkpoint_names

    def query(self, query: Query[ResponseT]) -> ResponseT:
        return query.execute(Path(self.key))

    def actions(self) -> dict[RunAction, Callable[[], object]]:
        actions: dict[RunAction, Callable[[], object]] = {}
        if self.channel and not self.channel.stop_requested:
            actions["Stop"] = self.channel.request_stop
        if self.channel and self.can_checkpoint:
            actions["Checkpoint"] = partial(self.channel.request_save, secrets.token_hex(8))
        if self.relaunch and not self.channel and self.phase is not Phase.SUCCEEDED:
            actions["Resume"] = self.relaunch
        return actions


def is_run_directory(folder: Path) -> bool:
    """Whether a run has written to the folder. A run.yaml proves nothing, since a project's manifest has that name."""
    markers = ("logs/attempt-1.json", "logs/attempt-1.log", "metrics.jsonl", "evaluations.jsonl")
    return any(fs.size(folder / marker) is not None for marker in markers)


def _find_run_directories(folder: Path, depth: int) -> Iterator[Path]:
    try:
        is_run = is_run_directory(folder)
        child_names = sorted(fs.names(folder)) if depth and not is_run else []
    except OSError:  # A folder such as lost+found cannot be read.
        return
    if is_run:
        yield folder
    for name in child_names:
        yield from _find_run_directories(folder / name, depth - 1)


def _attempt_history(
    directory: RunDirectory, record: RunRecord | None, attempts_by_number: dict[int, LocalAttempt]
) -> list[Attempt]:
    """Returns the status's `attempts`. Of one that ran on a cluster, the directory knows only its first step."""
    first_steps = {start.attempt: start.step for start in record.history} if record else {}
    numbers = {*first_steps, *attempts_by_number, directory.next_attempt() - 1} - {0}
    attempts = []
    for number in sorted(numbers)[-MAX_ATTEMPTS:]:
        fields: Json = {"number": number, "cluster": number, "spec_hash": "", "resumed_from": first_steps.get(number)}
        if local_attempt := attempts_by_number.get(number):
            fields.update(local_attempt.summary.ended or ())
            fields["started_at"] = local_attempt.started_at
            fields["ended_at"] = local_attempt.ended_at
        else:
            fields["started_at"] = datetime.fromtimestamp(directory.path.stat().st_mtime, UTC)
        fields["last_lines"] = fields.get("last_lines", [])[-MAX_LAST_LINES:]
        attempts.append(Attempt.model_validate(fields))
    return attempts


def _live_status(directory: RunDirectory, channel: Channel) -> Status:
    summary = channel.summary()
    if channel.stop_requested:
        phase = Phase.SUSPENDING
    elif summary.running or summary.progress:
        phase = Phase.RUNNING
    else:
        phase = Phase.STARTING
    return _to_status(_with_progress(directory, summary), phase)


def _inactive_status(directory: RunDirectory, record: RunRecord | None, last_attempt: LocalAttempt | None) -> Status:
    summary = _with_progress(directory, last_attempt.summary if last_attempt else AttemptSummary())
    if summary.ended:
        return _to_status(summary, _PHASE_BY_OUTCOME[summary.ended.outcome])
    if not last_attempt and record and summary.progress and record.exported_step == summary.progress.step:
        phase = Phase.SUCCEEDED
        message = f"The model of step {record.exported_step} is in {directory.model}"
    else:
        phase = None
        message = "It has noted no end: it was killed, or it ran elsewhere"
    return _to_status(summary.model_copy(update={"message": message}), phase)


def _to_status(summary: AttemptSummary, phase: Phase | None) -> Status:
    ended = summary.ended
    known_fault = known_faults.by_name(ended.signature if ended else None)
    warnings = [message for message in summary.concerns.values() if message]
    return Status(
        phase=phase,
        message=ended.message if ended else summary.message,
        problems=ended.problems[:MAX_PROBLEMS] if ended else warnings,
        diagnosis=known_fault.diagnosis if known_fault else None,
        progress=summary.progress,
        checkpoints=summary.checkpoints or [],
        save_answer=summary.save_answer,
        memory_adjustments=summary.memory_adjustments or [],
    )


def _with_progress(directory: RunDirectory, summary: AttemptSummary) -> AttemptSummary:
    """Fills in the progress from metrics.jsonl, if the attempt has reported none."""
    if summary.progress:
        return summary
    last_row = curves.last_row(directory.metrics_file)
    if not last_row:
        return summary
    return summary.model_copy(update={"progress": progress_of(int(last_row["step"]), None, [last_row], 0)})
