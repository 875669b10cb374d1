"""Runs one attempt on this machine: starts its process, and does for it what the reporter would.

main thread:    polls the attempt's progress, attaches pdb to a paused process, and handles Ctrl-C
copier thread:  the process's output -> the log's buffer, and the terminal
log's thread:   the log's buffer -> the log file
"""

import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import IO

from kubectl_nrl.debug import pdb_session
from kubectl_nrl.local.log import LocalLog
from kubectl_nrl.output import terminal
from kubectl_nrl.output.progress import ProgressView
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptSummary
from nrl_api.protocol.job_config import TRAINER_COMMAND, TRAINER_ENVIRONMENT, JobConfig
from nrl_api.status import MAX_TAIL_LINES
from nrl_operator.manifests.jobs import runner_arguments
from nrl_operator.reporter.programs.program import ProgramMonitor


def private_ray() -> dict[str, str]:
    """Returns the environment variables that keep other users and machines out of a local Ray."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback, on Linux too.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


class LocalJob:
    """The process of one local attempt: our trainer, or the runner of a user's program."""

    def __init__(self, job_config: JobConfig, log_path: Path) -> None:
        self.log_path = log_path
        self.interrupted = False
        self._job_config = job_config
        self._channel = Channel(Path(job_config.channel), job_config.attempt)
        self._program = ProgramMonitor(job_config) if job_config.spec.entrypoint else None
        self._log = LocalLog(log_path, _note)
        self._tail: deque[str] = deque(maxlen=MAX_TAIL_LINES)

    def run(self, folder: Path) -> int:
        """Runs the process in `folder` until it ends, and returns its exit code."""
        self.log_path.parent.mkdir(exist_ok=True)
        # The process ends when its standard input closes, so it cannot outlive us. It has a session of its own, so
        # that Ctrl-C reaches only us.
        with (
            subprocess.Popen(
                [sys.executable, *self._prepare(folder)],
                cwd=folder,
                env=self._environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            ) as process,
            ProgressView(has_steps=self._job_config.spec.mode != "evaluate") as view,
            self._stopping_on_signal(process),
            self._log,
        ):
            copier = threading.Thread(target=self._copy_output, args=(process.stdout, view), daemon=True)
            copier.start()
            while process.poll() is None:
                time.sleep(0.2)
                with suppress(OSError):  # Our own output may go to the disk that is full.
                    view.advance(self.summary().progress, quietly=True)
                pdb_session.attach_if_paused(self._job_config.pod_folder, self._channel, view.hidden)
            _kill_group(process)
            copier.join(timeout=10)
            self._log.flush()
            if self._job_config.purpose == "training":  # A rehearsal's numbers are of a miniature.
                with suppress(OSError, SystemExit):
                    summary = self.summary()
                    view.advance(summary.progress, quietly=True)
                    view.show_summary(summary.progress, summary.evaluations or ())
        return process.returncode

    def summary(self) -> AttemptSummary:
        """Returns what the attempt has reported so far."""
        if not self._program:
            return self._channel.summary()
        self._program.catch_up(self._log.file.location())
        return self._program.summary(list(self._tail))

    def _prepare(self, folder: Path) -> list[str]:
        """Writes the files that the process needs, and returns the arguments for Python that start it."""
        if self._program:
            self._program.install_runner()
            with chdir(folder):
                self._program.prepare()
            return runner_arguments(self._job_config)
        file = Path(self._job_config.channel, "assignment.json")
        file.write_text(self._job_config.dumps(), encoding="utf-8")
        return [*TRAINER_COMMAND, str(file)]

    def _environment(self) -> dict[str, str]:
        variables = self._job_config.spec.env or ()
        spec_env = {variable.name: variable.value or "" for variable in variables if not variable.value_from}
        # Our Python comes first, so that a program's `python` is the one whose Ray it meets.
        path = {"PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"}
        return TRAINER_ENVIRONMENT | dict(os.environ) | path | spec_env | private_ray()

    def _copy_output(self, stream: IO[bytes], view: ProgressView) -> None:
        for data in stream:
            self._log.write(data)
            if line := data.decode(errors="replace").rstrip("\r\n"):
                self._tail.append(line)
            with suppress(OSError, SystemExit):  # Our reader has gone, as after `| head`. The run need not.
                view.print(line)

    @contextmanager
    def _stopping_on_signal(self, process: subprocess.Popen[bytes]) -> Iterator[None]:
        """Makes the first Ctrl-C or SIGTERM request a clean stop, and the second kill the process."""

        def handle(*_: object) -> None:
            self.interrupted = True
            if self._channel.stop_requested or not self._channel.has_begun():
                _kill_group(process)
                return
            try:
                self._channel.request_stop()
            except OSError:  # The disk has no room even for an empty file.
                _kill_group(process)
            else:
                _note(f"Stopping, {self._describe_stop()}. Press Ctrl-C again to stop at once.")

        previous_handlers = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _describe_stop(self) -> str:
        if not self._program:
            return "with a checkpoint of the last finished step"
        return "by SIGTERM, once its steps are saved" if self._job_config.spec.framework else "by SIGTERM"


def _note(text: str) -> None:
    """Prints to standard error, which may be closed or on a full disk."""
    with suppress(OSError, SystemExit):
        terminal.note(text)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
