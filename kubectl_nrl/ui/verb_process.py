"""Runs a verb of the plugin on a form's manifest, so that the web UI does just what the terminal does."""

import os
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO

from nrl_api.errors import UserError

_TAIL_BYTES = 2**18


class VerbProcess:
    """A `kubectl nrl VERB` subprocess that reads its manifest from standard input.

    It may outlive the web UI, so it writes to files, and is in a session of its own, out of Ctrl-C's reach.
    """

    def __init__(self, verb: str, *flags: str, manifest: str, folder: Path, quiet: bool = False) -> None:
        self._stdout = self._temporary_file()
        self._stderr = self._temporary_file()
        with tempfile.TemporaryFile() as stdin:
            stdin.write(manifest.encode())
            stdin.seek(0)
            try:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "kubectl_nrl", verb, "--filename=-", *flags],
                    cwd=folder,
                    env=_environment(),
                    stdin=stdin,
                    stdout=subprocess.DEVNULL if quiet else self._stdout,
                    stderr=self._stderr,
                    start_new_session=True,
                )
            except OSError as error:
                raise UserError(f"cannot work in {folder}: {error.strerror}") from None
        # This reaps the process. A zombie's pid would pass for a live one.
        threading.Thread(target=self.process.wait, daemon=True).start()

    @property
    def running(self) -> bool:
        return self.process.returncode is None

    @property
    def output(self) -> str:
        """The end of its standard output so far."""
        return _read_tail(self._stdout)

    @property
    def problems(self) -> list[str]:
        """Why it failed. The list is empty while it runs, and if it succeeded."""
        if self.running or self.process.returncode == 0:
            return []
        lines = _read_tail(self._stderr).splitlines()
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        return errors or lines[-1:] or [f"it ended with the code {self.process.returncode}"]

    @property
    def notes(self) -> list[str]:
        """The notes and warnings that it has printed."""
        return [line for line in _read_tail(self._stderr).splitlines() if line.startswith(("note: ", "warning: "))]

    def wait(self) -> str:
        """Waits for it to exit, and returns its output or raises its problems."""
        self.process.wait()
        if problems := self.problems:
            raise UserError(*problems)
        return self.output

    def _temporary_file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as this object
        weakref.finalize(self, file.close)
        return file


def _environment() -> dict[str, str]:
    """Returns our environment with absolute paths in KUBECONFIG, since the process works in another folder."""
    environment = dict(os.environ)
    paths = [str(Path(path).absolute()) for path in environment.get("KUBECONFIG", "").split(os.pathsep) if path]
    if paths:
        environment["KUBECONFIG"] = os.pathsep.join(paths)
    return environment


def _read_tail(file: IO[bytes]) -> str:
    start = max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES)
    return os.pread(file.fileno(), _TAIL_BYTES, start).decode(errors="replace")
