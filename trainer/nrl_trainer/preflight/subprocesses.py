"""Checks in processes of their own: those that may crash, or would leave something behind."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from nrl_api.errors import one_line
from nrl_api.protocol import known_faults

PYTHON = (sys.executable, "-u", "-P")


@dataclass(frozen=True)
class Failure:
    output: str
    code: int | None  # None: it ran out of time.

    @property
    def reason(self) -> str:
        """The line that says the most."""
        lines = [line for line in self.output.splitlines() if line[:1].strip()]  # Not a traceback's frames.
        known = known_faults.find(self.output)
        telling = [line for line in lines if known and known_faults.find(line) is known]
        if self.code is None:
            return "it did not end in time"
        if self.code < 0 and not telling:
            return f"it was ended by a signal: {signal.strsignal(-self.code)}"
        return one_line((telling or lines or [f"it exited with code {self.code}"])[-1], 400)


def run(commands: Sequence[Sequence[str]], seconds: float) -> Failure | None:
    """All at once. The first failure ends the others, which may be waiting for it."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        running = {}
        for command in commands:
            file = stack.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
            stack.enter_context(process)
            stack.callback(process.kill)
            running[process] = file
        while running := {process: file for process, file in running.items() if process.poll() != 0}:
            failed = [process for process in running if process.returncode]
            if failed or time.monotonic() > deadline:
                process = next(iter(failed or running))
                running[process].seek(0)
                return Failure(running[process].read().decode(errors="replace"), process.returncode)
            time.sleep(0.05)
    return None
