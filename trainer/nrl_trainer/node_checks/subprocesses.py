"""Runs checks in subprocesses, for those that may crash or would leave state behind."""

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
class ProcessFailure:
    """The output and the exit code of a subprocess that failed."""

    output: str
    exit_code: int | None  # None if it ran out of time.

    @property
    def reason(self) -> str:
        """The most telling line of the output, or else how the process ended."""
        if self.exit_code is None:
            return "it did not end in time"
        lines = [line for line in self.output.splitlines() if line[:1].strip()]  # A traceback's frames are indented.
        fault = known_faults.find(self.output)
        fault_lines = [line for line in lines if fault and known_faults.find(line) is fault]
        if self.exit_code < 0 and not fault_lines:
            return f"it was ended by a signal: {signal.strsignal(-self.exit_code)}"
        candidates = fault_lines or lines or [f"it exited with code {self.exit_code}"]
        return one_line(candidates[-1], 400)


def run(commands: Sequence[Sequence[str]], timeout_seconds: float) -> ProcessFailure | None:
    """Runs the commands in parallel. The first failure ends the others, which may be waiting for it."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    deadline = time.monotonic() + timeout_seconds
    with ExitStack() as stack:
        output_files = {}
        for command in commands:
            file = stack.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
            stack.enter_context(process)
            stack.callback(process.kill)
            output_files[process] = file
        while running_or_failed := [process for process in output_files if process.poll() != 0]:
            failed = [process for process in running_or_failed if process.returncode]
            if failed or time.monotonic() > deadline:
                process = (failed or running_or_failed)[0]
                output_files[process].seek(0)
                return ProcessFailure(output_files[process].read().decode(errors="replace"), process.returncode)
            time.sleep(0.05)
    return None
