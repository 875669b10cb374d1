"""One attempt of a user's program, seen from beside it: prepares its runner, and makes a summary of what it says."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import nrl_api
import nrl_pod
from nrl_api.causes import Cause, RetryableError
from nrl_api.code_delivery import code_fetch
from nrl_api.errors import UserError, one_line
from nrl_api.protocol import known_faults
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded, AttemptSummary, CommitPinned, ProgressUpdate, StatusMessage
from nrl_api.protocol.job_config import JobConfig
from nrl_api.spec.code import Code
from nrl_api.spec.pods import STORAGE_PATH, UNWRITABLE_VOLUME_HINT
from nrl_api.spec.root import Spec
from nrl_api.status import MAX_LAST_LINES, Checkpoint
from nrl_api.storage import fs
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.code_folder import CodeFolder
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.manifests.jobs import runner_arguments
from nrl_operator.reporter.programs import nemo_rl, reports
from nrl_operator.reporter.programs.metrics_log import Ledger
from nrl_operator.reporter.programs.reported_checkpoints import ReportedCheckpoints
from nrl_operator.reporter.programs.reports import Lines, Report
from nrl_pod import packages
from nrl_pod.entrypoint.config import INTERIM_CONFIG, MISSING_CHECKPOINTS, UNSAVED_STEPS, RunnerConfig
from nrl_pod.node_agent.roles import roles_of

_READING_SECONDS = 2  # At a time, so that a flood of reports holds up neither the status nor the log.


class ProgramMonitor:
    def __init__(self, assignment: JobConfig) -> None:
        self._assignment = assignment
        self._directory = RunDirectory(assignment.run_directory)
        self._channel = Channel(Path(assignment.channel), assignment.attempt)
        self._runner, self._plan_file = map(Path, runner_arguments(assignment)[1:])
        self._progress = Path(assignment.channel, "progress.jsonl")
        self._reports = Lines()
        self._output = Lines()
        self._ledger = Ledger(self._directory)
        self._checkpoints: ReportedCheckpoints | None = None
        self._knows_missing_checkpoints = False
        self._plan: RunnerConfig | None = None
        self._nemo: nemo_rl.Output | None = None
        self._unreadable = self._trouble = ""
        self._seen = AttemptSummary()

    def install_runner(self) -> None:
        """Before the job is submitted."""
        if not (main := self._runner / "__main__.py").exists():
            fs.replace(self._plan_file.with_name(INTERIM_CONFIG), self._interim_plan().dumps())
            for package in (nrl_api, nrl_pod):
                shutil.copytree(package.__path__[0], self._runner / package.__name__, dirs_exist_ok=True)
            fs.replace(main, b"from nrl_pod.entrypoint.runner import main\n\nraise SystemExit(main())\n")

    def prepare(self) -> None:
        """The runner waits for this. It is done once, also if we restart."""
        if not self._plan_file.exists():
            fs.replace(self._plan_file, self._make_plan().dumps())
        plan = RunnerConfig.load(self._plan_file)
        if self._assignment.spec.framework:
            self._nemo = nemo_rl.Output(plan.command, plan.first_step)
        self._plan = plan

    @property
    def is_behind(self) -> bool:
        """Whether the run directory lacks some of what the program has reported."""
        return bool(self._trouble)

    def catch_up(self, output: Path | None) -> None:
        """`output` is the file that the program prints to."""
        if not self._plan or self._plan.refusal:
            return
        ended = self._channel.summary().ended  # First, so that all that the program said before it is read.
        troubles: list[str] = []
        with _noting(troubles):
            self._record(output, troubles, has_ended=bool(ended))
        with _noting(troubles):
            if (packed := packages.archive_file(CodeFolder.in_pod_folder(self._assignment.door))).exists():
                code_fetch.keep_packages(self._assignment, packed)
            if ended:
                AppendableFile(self._directory.metrics_file).publish(Path(self._assignment.channel))
        self._trouble = troubles[0] if troubles else ""
        checkpoints = self._listed_checkpoints()
        if ended and self._nemo:
            ended = self._nemo.verdict(ended, checkpoints[0].step if checkpoints else 0)
        self._seen = AttemptSummary(progress=self._ledger.progress(), checkpoints=checkpoints, ended=ended)

    def summary(self, tail: list[str]) -> AttemptSummary:
        """As of the last `catch_up`. `tail` is the end of its output."""
        summary = self._channel.summary()
        seen = self._seen
        ended = seen.ended if self._plan and not self._plan.refusal else summary.ended
        concerns = {"ProgressUnreadable": self._trouble or self._unreadable}
        changes = {"checkpoints": seen.checkpoints, "concerns": concerns, "ended": None}
        summary = summary.model_copy(update=changes)
        summary = summary.after(ProgressUpdate(progress=seen.progress)) if seen.progress else summary
        return summary.after(_explained(ended, tail)) if ended else summary

    def _record(self, output: Path | None, troubles: list[str], *, has_ended: bool) -> None:
        """While the steps cannot be written, reports beyond a thousand wait in their file and not in memory."""
        self._checkpoints = checkpoints = self._checkpoints or ReportedCheckpoints(self._directory)
        self._forget_missing(checkpoints)
        deadline = time.monotonic() + _READING_SECONDS
        with _noting(troubles):
            if self._ledger.is_full:
                self._ledger.write()
            for report in self._new_reports(output, has_ended=has_ended):
                self._ledger.add(report)
                if report.checkpoint:
                    checkpoints.add(report.step, report.checkpoint)
                if self._ledger.is_full:
                    self._ledger.write()
                if time.monotonic() > deadline and not has_ended:
                    break
            self._ledger.write()
            if checkpoints.paths or self._nemo:
                self._ledger.load()  # For the time that went into each checkpoint.
        if self._nemo and self._plan:
            checkpoints.replace(nemo_rl.checkpoints(self._plan.command))
            self._mark_unsaved_steps(self._ledger.step > max(checkpoints.paths, default=0))
        checkpoints.forget_removed()
        checkpoints.write()

    def _new_reports(self, output: Path | None, *, has_ended: bool) -> Iterator[Report]:
        for line in filter(str.strip, self._reports.of(self._progress, is_closed=has_ended)):
            try:
                report, faults = reports.parse(line)
            except UserError as error:
                self._unreadable = one_line(f"A line of $NRL_PROGRESS was passed over: {error}", 300)
                continue
            if faults:
                self._unreadable = one_line(f"Part of the report of step {report.step} was left out: {faults[0]}", 300)
            yield report
        if self._nemo and output:
            for report in filter(None, map(self._nemo.read, self._output.of(output))):
                with suppress(OSError):
                    self._progress.touch()  # The runner tells a stall by this file.
                yield report

    def _forget_missing(self, checkpoints: ReportedCheckpoints) -> None:
        """Once, since the program may write such a checkpoint anew. The runner lists them before the program begins."""
        if not self._knows_missing_checkpoints:
            with suppress(FileNotFoundError, ValueError):
                checkpoints.forget(json.loads(self._plan_file.with_name(MISSING_CHECKPOINTS).read_bytes()))
                self._knows_missing_checkpoints = True

    def _mark_unsaved_steps(self, has_any: bool) -> None:
        marker = self._plan_file.with_name(UNSAVED_STEPS)
        if has_any:
            marker.touch()
        else:
            marker.unlink(missing_ok=True)

    def _listed_checkpoints(self) -> list[Checkpoint] | None:
        if not self._checkpoints:
            return None
        return [
            Checkpoint(step=step, path=path, trained_seconds=round(self._ledger.seconds_until(step)))
            for step, path in reversed(self._checkpoints.paths.items())
        ]

    def _interim_plan(self) -> RunnerConfig:
        """All of the plan that needs no storage."""
        assignment = self._assignment
        spec = self._assignment.spec
        code = self._assignment.spec.code or Code()
        return RunnerConfig(
            command=nemo_rl.command(spec, assignment.run_directory) if spec.framework else list(spec.entrypoint or ()),
            environment={
                "NRL_RUN_DIRECTORY": assignment.run_directory,
                "NRL_ATTEMPT": str(assignment.attempt),
                "NRL_PROGRESS": str(self._progress),
                "PYTHONUNBUFFERED": "1",
            },
            roles=roles_of(spec.cluster.workers),
            door=assignment.door,
            events=str(self._channel.events_file),
            stop=str(self._channel.stop_file),
            pulse=str(self._channel.heartbeat_file),
            progress=str(self._progress),
            project=code.path,
            libraries=code.libraries or [],
            packages=code.packages or [],
            grace_seconds=spec.checkpoints.grace_period_seconds,
            stall_seconds=spec.deadlines.stall_seconds,
            start_seconds=spec.deadlines.start_seconds,
            local=assignment.local,
            shared_volumes=_shared_volumes(spec),
        )

    def _make_plan(self) -> RunnerConfig:
        plan = self._interim_plan()
        try:
            self._set_up()
            if self._assignment.spec.framework:
                plan = replace(plan, checkpoint_folder=str(nemo_rl.checkpoint_folder(plan.command)))
            saved = self._saved(plan.command)
        except Exception as error:  # noqa: BLE001 - or the runner would wait for its plan in vain
            refusal = _refusal(error, self._directory.path)
            return replace(plan, refusal=refusal.model_dump_json(by_alias=True))
        return replace(plan, first_step=max(saved, default=0), checkpoints=[saved[n] for n in sorted(saved)[::-1]])

    def _set_up(self) -> None:
        assignment = self._assignment
        directory = self._directory
        self._channel.send(StatusMessage(message="Preparing the program"))
        directory.require_owner(assignment.name, assignment.uid)
        directory.take_over(assignment.attempt)
        directory.write_record(assignment.record({}, {}))
        if commit := code_fetch.stage(assignment).commit:
            self._channel.send(CommitPinned(commit=commit))

    def _saved(self, command: list[str]) -> dict[int, str]:
        if self._assignment.spec.framework:
            return nemo_rl.checkpoints(command)
        checkpoints = ReportedCheckpoints(self._directory)
        checkpoints.forget_removed()
        return checkpoints.paths


@contextmanager
def _noting(troubles: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the program can put anything in its run directory
        troubles.append(one_line(f"Cannot record the program's progress, and will keep trying: {error!r}", 300))


def _shared_volumes(spec: Spec) -> list[str]:
    """Where every pod of the run mounts the same claim."""
    paths = [mount.mount_path for mount in spec.mounts or () if mount.persistent_volume_claim]
    return [*paths, STORAGE_PATH] if spec.storage and spec.storage.claim_name else paths


def _refusal(error: Exception, run_directory: Path) -> AttemptEnded:
    cause = Cause.BAD_INPUT
    message = str(error)
    if isinstance(error, RetryableError):
        cause = error.kind
    elif isinstance(error, PermissionError):
        hint = f"; {UNWRITABLE_VOLUME_HINT}" if fs.on_disk(run_directory) else ""
        message = f"cannot use the storage: {error}{hint}"
    elif isinstance(error, OSError):
        cause = Cause.STORAGE
        message = f"cannot use the storage: {error}"
    elif not isinstance(error, UserError):
        cause = Cause.EXCEPTION
        message = f"cannot prepare the program: {error!r}"
    return AttemptEnded(outcome="Failed", cause=cause, message=one_line(message))


def _explained(ended: AttemptEnded, tail: list[str]) -> AttemptEnded:
    """An exit code says little, and the last lines may say what is wrong."""
    if ended.cause not in (Cause.EXCEPTION, Cause.CRASHED):
        return ended
    lines = [line for line in tail if line != ended.message][-MAX_LAST_LINES:]
    changes: dict[str, object] = {"last_lines": lines}
    if signature := known_faults.find("\n".join(lines)):
        changes |= {"signature": signature.name, "cause": signature.cause}
    if lines and ended.cause is Cause.EXCEPTION:
        changes["message"] = one_line(f"{ended.message}: {lines[-1]}", 500)
    return ended.model_copy(update=changes)
