"""Runs a verb of the plugin on a form's manifest, so that the page does just what the terminal does."""

import os
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO

from nrl_api.errors import UserError

_READ_BYTES = 2**18


class VerbProcess:
    def __init__(self, verb: str, *flags: str, manifest: str, folder: Path, quiet: bool = False) -> None:
        """It may outlive the page, so it writes to files and is out of Ctrl-C's reach."""
        self._out, self._err = self._file(), self._file()
        configs = [str(Path(each).absolute()) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
        with tempfile.TemporaryFile() as text:
            text.write(manifest.encode())
            text.seek(0)
            try:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "kubectl_nrl", verb, "--filename=-", *flags],
                    cwd=folder,
                    env=os.environ | {"KUBECONFIG": os.pathsep.join(configs)} if configs else None,
                    stdin=text,
                    stdout=subprocess.DEVNULL if quiet else self._out,
                    stderr=self._err,
                    start_new_session=True,
                )
            except OSError as error:
                raise UserError(f"cannot work in {folder}: {error.strerror}") from None
        threading.Thread(target=self.process.wait, daemon=True).start()  # Or its id would pass for a live one.

    @property
    def running(self) -> bool:
        return self.process.returncode is None

    @property
    def output(self) -> str:
        return _end_of(self._out)

    @property
    def problems(self) -> list[str]:
        if self.running or not self.process.returncode:
            return []
        lines = _end_of(self._err).splitlines()
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        return errors or lines[-1:] or [f"it ended with the code {self.process.returncode}"]

    @property
    def notes(self) -> list[str]:
        return [line for line in _end_of(self._err).splitlines() if line.startswith(("note: ", "warning: "))]

    def finish(self) -> str:
        self.process.wait()
        if problems := self.problems:
            raise UserError(*problems)
        return self.output

    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as this object
        weakref.finalize(self, file.close)
        return file


def _end_of(file: IO[bytes]) -> str:
    start = max(0, os.fstat(file.fileno()).st_size - _READ_BYTES)
    return os.pread(file.fileno(), _READ_BYTES, start).decode(errors="replace")
