"""One attempt on this machine: starts its process, and does for it what the reporter would."""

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
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback, on Linux too.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


class LocalJob:
    def __init__(self, assignment: JobConfig, log: Path) -> None:
        self.log = log
        self.interrupted = False
        self._assignment = assignment
        self._channel = Channel(Path(assignment.channel), assignment.attempt)
        self._program = ProgramMonitor(assignment) if assignment.spec.entrypoint else None
        self._log = LocalLog(log, _note)
        self._tail: deque[str] = deque(maxlen=MAX_TAIL_LINES)

    def run(self, folder: Path) -> int:
        """Returns the exit code."""
        self.log.parent.mkdir(exist_ok=True)
        # It ends when its standard input closes, so it cannot outlive us. In its own session, Ctrl-C misses it.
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
            ProgressView(has_steps=self._assignment.spec.mode != "evaluate") as view,
            self._stopping_on_signal(process),
            self._log,
        ):
            copier = threading.Thread(target=self._copy, args=(process.stdout, view), daemon=True)
            copier.start()
            while process.poll() is None:
                time.sleep(0.2)
                with suppress(OSError):  # Our own output may go to the disk that is full.
                    view.advance(self.summary().progress, quietly=True)
                pdb_session.attach_here(Path(self._assignment.door), self._channel, view.hidden)
            _kill_group(process)
            copier.join(timeout=10)
            self._log.save()
            if self._assignment.purpose == "training":  # A rehearsal's numbers are of a miniature.
                with suppress(OSError, SystemExit):
                    view.advance((summary := self.summary()).progress, quietly=True)
                    view.sum_up(summary.progress, summary.evaluations or ())
        return process.returncode

    def summary(self) -> AttemptSummary:
        if not self._program:
            return self._channel.summary()
        self._program.catch_up(self._log.file.location())
        return self._program.summary(list(self._tail))

    def _prepare(self, folder: Path) -> list[str]:
        if self._program:
            self._program.install_runner()
            with chdir(folder):
                self._program.prepare()
            return runner_arguments(self._assignment)
        file = Path(self._assignment.channel, "assignment.json")
        file.write_text(self._assignment.dumps(), encoding="utf-8")
        return [*TRAINER_COMMAND, str(file)]

    def _environment(self) -> dict[str, str]:
        own = {each.name: each.value or "" for each in self._assignment.spec.env or () if not each.value_from}
        # So that a program's `python` is the one whose Ray it meets.
        path = {"PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"}
        return TRAINER_ENVIRONMENT | dict(os.environ) | path | own | private_ray()

    def _copy(self, stream: IO[bytes], view: ProgressView) -> None:
        for data in stream:
            self._log.write(data)
            if line := data.decode(errors="replace").rstrip("\r\n"):
                self._tail.append(line)
            with suppress(OSError, SystemExit):  # Our reader has gone, as after `| head`. The run need not.
                view.print(line)

    @contextmanager
    def _stopping_on_signal(self, process: subprocess.Popen[bytes]) -> Iterator[None]:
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
                _note(f"Stopping, {self._way_of_stopping()}. Press Ctrl-C again to stop at once.")

        before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _way_of_stopping(self) -> str:
        if not self._program:
            return "with a checkpoint of the last finished step"
        return "by SIGTERM, once its steps are saved" if self._assignment.spec.framework else "by SIGTERM"


def _note(text: str) -> None:
    with suppress(OSError, SystemExit):
        terminal.note(text)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
