"""One attempt of a user's program, seen from beside it: prepares its runner, and makes a summary of what it says."""

import shutil
from contextlib import suppress
from pathlib import Path

import nrl_api
import nrl_pod
from nrl_api import places, signatures, staging
from nrl_api.assignment import Assignment
from nrl_api.causes import Cause, PassingError
from nrl_api.channel import Channel
from nrl_api.code import Code
from nrl_api.code_folder import CodeFolder
from nrl_api.errors import UserError, one_line
from nrl_api.events import Advanced, Doing, Ended, Pinned, Summary
from nrl_api.run_directory import RunDirectory
from nrl_api.status import MAX_LAST_LINES
from nrl_operator.programs import nemo_rl
from nrl_operator.programs.ledger import Ledger
from nrl_operator.programs.reports import Lines, Report
from nrl_pod import packages
from nrl_pod.plan import Plan, roles_of


def runner_arguments(assignment: Assignment) -> list[str]:
    """For Python. The folder has a copy of our own code, since the image need not."""
    return ["-u", f"{assignment.channel}/runner", f"{assignment.channel}/plan.json"]


class Program:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._directory = assignment, RunDirectory(assignment.run_directory)
        self._channel = Channel(Path(assignment.channel), assignment.attempt)
        self._runner, self._plan_file = map(Path, runner_arguments(assignment)[1:])
        self._progress = Path(assignment.channel, "progress.jsonl")
        self._reports, self._output = Lines(), Lines()
        self._ledger: Ledger | None = None
        self._plan: Plan | None = None
        self._nemo: nemo_rl.Output | None = None
        self._unreadable = self._trouble = ""
        self._seen = Summary()

    def install_runner(self) -> None:
        """Before the job is submitted."""
        if not (main := self._runner / "__main__.py").exists():
            for package in (nrl_api, nrl_pod):
                shutil.copytree(package.__path__[0], self._runner / package.__name__, dirs_exist_ok=True)
            places.replace(main, b"from nrl_pod.runner import main\n\nraise SystemExit(main())\n")

    def prepare(self) -> None:
        """The runner waits for this. It is done once, also if we restart."""
        if not self._plan_file.exists():
            places.replace(self._plan_file, self._make_plan().dumps())
        plan = Plan.load(self._plan_file)
        if self._assignment.spec.framework:
            self._nemo = nemo_rl.Output(plan.command, plan.first_step)
        self._plan = plan

    def catch_up(self, output: Path | None) -> None:
        """`output` is the file that the program prints to."""
        if not self._plan or self._plan.refusal:
            return
        ended = self._channel.summary().ended  # First, so that all that the program said before it is read.
        try:
            self._ledger = ledger = self._ledger or Ledger(self._directory)
            self._read(ledger, output)
            if self._nemo:
                ledger.know_checkpoints(nemo_rl.checkpoints(self._plan.command))
            ledger.write()
            self._trouble = ""
            if (packed := packages.packed(CodeFolder.behind(self._assignment.door))).exists():
                staging.keep_packages(self._assignment, packed)
        except Exception as error:  # noqa: BLE001 - the program can put anything in its run directory
            self._trouble = one_line(f"Cannot record the program's progress, and will keep trying: {error!r}", 300)
        checkpoints = self._ledger.checkpoints() if self._ledger else None
        if ended and self._nemo:
            ended = self._nemo.verdict(ended, checkpoints[0].step if checkpoints else 0)
        self._seen = Summary(progress=self._ledger and self._ledger.progress(), checkpoints=checkpoints, ended=ended)

    def summary(self, tail: list[str]) -> Summary:
        """As of the last `catch_up`. `tail` is the end of its output."""
        summary, seen = self._channel.summary(), self._seen
        ended = summary.ended if self._plan and self._plan.refusal else seen.ended
        concerns = {"ProgressUnreadable": self._trouble or self._unreadable}
        changes = {"checkpoints": seen.checkpoints, "concerns": concerns, "ended": None}
        summary = summary.model_copy(update=changes)
        summary = summary.after(Advanced(progress=seen.progress)) if seen.progress else summary
        return summary.after(_explained(ended, tail)) if ended else summary

    def _read(self, ledger: Ledger, output: Path | None) -> None:
        for line in filter(str.strip, self._reports.of(self._progress)):
            try:
                ledger.add(Report.parse(line))
            except UserError as error:
                self._unreadable = one_line(f"A line of $NRL_PROGRESS was passed over: {error}", 300)
        if self._nemo and output:
            for report in filter(None, map(self._nemo.read, self._output.of(output))):
                ledger.add(report)
                self._progress.touch()  # The runner tells a stall by this file.

    def _make_plan(self) -> Plan:
        assignment, spec, code = self._assignment, self._assignment.spec, self._assignment.spec.code or Code()
        command = nemo_rl.command(spec, assignment.run_directory) if spec.framework else list(spec.entrypoint or ())
        saved: dict[int, str] = {}
        refusal = None
        try:
            self._set_up()
            saved = self._saved(command)
        except Exception as error:  # noqa: BLE001 - or the runner would wait for its plan in vain
            refusal = _refusal(error).model_dump_json(by_alias=True)
        return Plan(
            command=command,
            environment={
                "NRL_RUN_DIRECTORY": assignment.run_directory,
                "NRL_ATTEMPT": str(assignment.attempt),
                "NRL_PROGRESS": str(self._progress),
                "NRL_CHECKPOINT": saved[max(saved)] if saved else "",
                "PYTHONUNBUFFERED": "1",
            },
            roles=roles_of(spec.cluster.workers),
            door=assignment.door,
            events=str(self._channel.events_file),
            stop=str(self._channel.stop_file),
            pulse=str(self._channel.pulse_file),
            progress=str(self._progress),
            project=code.path,
            libraries=code.libraries or [],
            packages=code.packages or [],
            grace_seconds=spec.checkpoints.grace_period_seconds,
            stall_seconds=spec.deadlines.stall_seconds,
            local=assignment.local,
            first_step=max(saved, default=0),
            refusal=refusal,
        )

    def _set_up(self) -> None:
        assignment, directory = self._assignment, self._directory
        self._channel.send(Doing(message="Preparing the program"))
        directory.require_owner(assignment.name, assignment.uid)
        directory.take_over(assignment.attempt)
        directory.write_record(assignment.record({}, {}))
        if commit := staging.stage(assignment).commit:
            self._channel.send(Pinned(commit=commit))

    def _saved(self, command: list[str]) -> dict[int, str]:
        if self._assignment.spec.framework:
            return nemo_rl.checkpoints(command)
        ledger = Ledger(self._directory)
        with suppress(OSError):
            ledger.write()
        return {each.step: each.path for each in ledger.checkpoints()}


def _refusal(error: Exception) -> Ended:
    cause, message = Cause.BAD_INPUT, str(error)
    if isinstance(error, PassingError):
        cause = error.kind
    elif isinstance(error, OSError):
        cause, message = (
            cause if isinstance(error, PermissionError) else Cause.STORAGE,
            f"cannot use the storage: {error}",
        )
    elif not isinstance(error, UserError):
        cause, message = Cause.EXCEPTION, f"cannot prepare the program: {error!r}"
    return Ended(outcome="Failed", cause=cause, message=one_line(message))


def _explained(ended: Ended, tail: list[str]) -> Ended:
    """An exit code says little, and the last lines may say what is wrong."""
    if ended.cause not in (Cause.EXCEPTION, Cause.CRASHED):
        return ended
    lines = [line for line in tail if line != ended.message][-MAX_LAST_LINES:]
    changes: dict[str, object] = {"last_lines": lines}
    if signature := signatures.find("\n".join(lines)):
        changes |= {"signature": signature.name, "cause": signature.cause}
    if lines and ended.cause is Cause.EXCEPTION:
        changes["message"] = one_line(f"{ended.message}: {lines[-1]}", 500)
    return ended.model_copy(update=changes)
