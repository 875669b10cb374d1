"""One attempt of a user's program, seen from beside it: records what it reports, and makes a summary of that."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nrl_api.causes import Cause
from nrl_api.code_delivery import code_fetch
from nrl_api.errors import UserError, one_line
from nrl_api.protocol import known_faults
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded, AttemptSummary, ProgressUpdate
from nrl_api.protocol.job_config import JobConfig
from nrl_api.status import MAX_LAST_LINES, Checkpoint
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.code_folder import CodeFolder
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.reporter.programs import nemo_rl, reports
from nrl_operator.reporter.programs.metrics_log import MetricsLog
from nrl_operator.reporter.programs.reported_checkpoints import ReportedCheckpoints
from nrl_operator.reporter.programs.reports import LineFollower, ProgressReport
from nrl_operator.reporter.programs.runner_setup import RunnerSetup
from nrl_pod import packages
from nrl_pod.entrypoint.config import MISSING_CHECKPOINTS, UNSAVED_STEPS, RunnerConfig

_MAX_READING_SECONDS = 2  # At a time, so that a flood of reports holds up neither the status nor the log.


class ProgramMonitor:
    """Follows one attempt of a program. Call `install_runner`, `prepare`, and then `catch_up` again and again."""

    def __init__(self, job_config: JobConfig) -> None:
        self._job_config = job_config
        self._directory = RunDirectory(job_config.run_directory)
        self._channel = Channel(Path(job_config.channel), job_config.attempt)
        self._setup = RunnerSetup(job_config, self._channel)
        self._runner_config: RunnerConfig | None = None  # Set by `prepare`, which may run in another thread.
        self._nemo_output: nemo_rl.OutputParser | None = None

        self._report_lines = LineFollower()
        self._output_lines = LineFollower()
        self._metrics_log = MetricsLog(self._directory)
        self._checkpoints: ReportedCheckpoints | None = None
        self._knows_missing_checkpoints = False
        self._parse_warning = ""
        self._storage_error = ""
        self._recorded = AttemptSummary()  # As of the last `catch_up`.

    def install_runner(self) -> None:
        """Puts the runner in place. This must precede the job's submission."""
        self._setup.install()

    def prepare(self) -> None:
        """Takes over the run directory and writes the runner's config, upon which the runner starts the program."""
        runner_config = self._setup.write_config()
        if self._job_config.spec.framework:
            self._nemo_output = nemo_rl.OutputParser(runner_config.command, runner_config.first_step)
        self._runner_config = runner_config

    @property
    def is_behind(self) -> bool:
        """Whether the run directory lacks some of what the program has reported."""
        return bool(self._storage_error)

    def catch_up(self, output_file: Path | None) -> None:
        """Records the new reports in the run directory. `output_file` is the file that the program prints to."""
        if not self._may_run:
            return
        ended = self._channel.summary().ended  # First, so that all that the program reported before it is read.
        errors: list[str] = []
        with _collecting_errors(errors):
            self._record(output_file, errors, has_ended=bool(ended))
        with _collecting_errors(errors):
            archive = packages.archive_file(CodeFolder.in_pod_folder(self._job_config.pod_folder))
            if archive.exists():
                code_fetch.keep_packages(self._job_config, archive)
            if ended:
                AppendableFile(self._directory.metrics_file).publish(Path(self._job_config.channel))
        self._storage_error = errors[0] if errors else ""

        checkpoints = self._checkpoints_for_status()
        if ended and self._nemo_output:
            ended = self._nemo_output.true_result(ended, checkpoints[0].step if checkpoints else 0)
        self._recorded = AttemptSummary(progress=self._metrics_log.progress(), checkpoints=checkpoints, ended=ended)

    def summary(self, tail: list[str]) -> AttemptSummary:
        """Returns the summary as of the last `catch_up`. `tail` is the end of the program's output."""
        summary = self._channel.summary()
        ended = self._recorded.ended if self._may_run else summary.ended
        warnings = {"ProgressUnreadable": self._storage_error or self._parse_warning}
        changes = {"checkpoints": self._recorded.checkpoints, "concerns": warnings, "ended": None}
        summary = summary.model_copy(update=changes)
        if self._recorded.progress:
            summary = summary.after(ProgressUpdate(progress=self._recorded.progress))
        if ended:
            summary = summary.after(_with_last_lines(ended, tail))
        return summary

    @property
    def _may_run(self) -> bool:
        """Whether the runner has been told to start the program."""
        return self._runner_config is not None and not self._runner_config.refusal

    def _record(self, output_file: Path | None, errors: list[str], *, has_ended: bool) -> None:
        """Records the steps and then the checkpoints, which are written even if the steps cannot be."""
        if not self._checkpoints:
            self._checkpoints = ReportedCheckpoints(self._directory)
        checkpoints = self._checkpoints
        self._forget_missing(checkpoints)
        with _collecting_errors(errors):
            self._record_reports(checkpoints, output_file, has_ended=has_ended)
        if self._nemo_output and self._runner_config:
            checkpoints.replace(nemo_rl.checkpoints(self._runner_config.command))
            self._mark_unsaved_steps(self._metrics_log.step > max(checkpoints.paths, default=0))
        checkpoints.forget_removed()
        checkpoints.write()

    def _record_reports(self, checkpoints: ReportedCheckpoints, output_file: Path | None, *, has_ended: bool) -> None:
        """Reads and writes in turns, so that while writing fails, further reports wait in their file, not in memory."""
        deadline = time.monotonic() + _MAX_READING_SECONDS
        if self._metrics_log.is_full:
            self._metrics_log.write()
        for report in self._new_reports(output_file, has_ended=has_ended):
            self._metrics_log.add(report)
            if report.checkpoint:
                checkpoints.add(report.step, report.checkpoint)
            if self._metrics_log.is_full:
                self._metrics_log.write()
            if time.monotonic() > deadline and not has_ended:
                break
        self._metrics_log.write()
        if checkpoints.paths or self._nemo_output:
            self._metrics_log.load()  # For the time that went into each checkpoint.

    def _new_reports(self, output_file: Path | None, *, has_ended: bool) -> Iterator[ProgressReport]:
        """Yields the reports in `$NRL_PROGRESS`, and then those that NeMo-RL's output amounts to."""
        for line in self._report_lines.new_lines(self._setup.progress_file, is_closed=has_ended):
            if line.strip() and (report := self._parse(line)):
                yield report
        if not self._nemo_output or not output_file:
            return
        for line in self._output_lines.new_lines(output_file):
            if report := self._nemo_output.read(line):
                with suppress(OSError):
                    self._setup.progress_file.touch()  # The runner tells a stall by this file.
                yield report

    def _parse(self, line: str) -> ProgressReport | None:
        try:
            report, problems = reports.parse(line)
        except UserError as error:
            self._parse_warning = one_line(f"A line of $NRL_PROGRESS was passed over: {error}", 300)
            return None
        if problems:
            self._parse_warning = one_line(f"Part of the report of step {report.step} was left out: {problems[0]}", 300)
        return report

    def _forget_missing(self, checkpoints: ReportedCheckpoints) -> None:
        """Drops the checkpoints that the runner found missing before the program began.

        That is done only once, since the program may write such a checkpoint anew.
        """
        if not self._knows_missing_checkpoints:
            with suppress(FileNotFoundError, ValueError):
                checkpoints.forget(json.loads(self._setup.config_file.with_name(MISSING_CHECKPOINTS).read_bytes()))
                self._knows_missing_checkpoints = True

    def _mark_unsaved_steps(self, has_any: bool) -> None:
        """Tells the runner, by a file, whether there are steps that no checkpoint holds."""
        marker = self._setup.config_file.with_name(UNSAVED_STEPS)
        if has_any:
            marker.touch()
        else:
            marker.unlink(missing_ok=True)

    def _checkpoints_for_status(self) -> list[Checkpoint] | None:
        if not self._checkpoints:
            return None
        return [
            Checkpoint(step=step, path=path, trained_seconds=round(self._metrics_log.seconds_until(step)))
            for step, path in reversed(self._checkpoints.paths.items())
        ]


@contextmanager
def _collecting_errors(errors: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the program can put anything in its run directory
        errors.append(one_line(f"Cannot record the program's progress, and will keep trying: {error!r}", 300))


def _with_last_lines(ended: AttemptEnded, tail: list[str]) -> AttemptEnded:
    """Adds the end of the output to a failure. An exit code says little, and the last lines may say what is wrong."""
    if ended.cause not in (Cause.EXCEPTION, Cause.CRASHED):
        return ended
    lines = [line for line in tail if line != ended.message][-MAX_LAST_LINES:]
    changes: dict[str, object] = {"last_lines": lines}
    if fault := known_faults.find("\n".join(lines)):
        changes |= {"signature": fault.name, "cause": fault.cause}
    if lines and ended.cause is Cause.EXCEPTION:
        changes["message"] = one_line(f"{ended.message}: {lines[-1]}", 500)
    return ended.model_copy(update=changes)
