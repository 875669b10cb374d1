"""Runs an environment's gateway on this machine, confined as a sandbox is, since its server may run a model's code."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from nrl_api.errors import UserError
from nrl_api.spec.environment_servers import KEY_VARIABLE, EnvironmentServer
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_pod.environments import gateway
from nrl_trainer.rollout.environments.connection import UNIX_PREFIX
from nrl_trainer.sandboxes import bubblewrap_command

log = logging.getLogger(__name__)
_DISK = "4Gi"
_MAX_LOG_LINE_BYTES = 4096


@contextmanager
def running(server: EnvironmentServer, venv: Path, key: str, folder: Path) -> Iterator[str]:
    """Gives the gateway's address, which is a socket in `folder`. Of the user's files it sees only the venv."""
    settings = SandboxPoolSpec.model_validate({"allowEgress": server.environment.allow_egress, "disk": _DISK})
    own_python = [] if sys.base_prefix in ("/usr", "/usr/local") else [sys.base_prefix]
    command = [str(venv / "bin/python"), "-I", "-c", Path(gateway.__file__).read_text(), "--fd", "0"]
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen(gateway.BACKLOG)
        process = bubblewrap_command.start_confined(
            settings,
            command,
            read_only=[*own_python, str(venv)],
            variables=_own_variables(server) | {KEY_VARIABLE: key},
            stdin=listener,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    relay = threading.Thread(target=_log_output, args=(server.name, process.stdout), name=server.name, daemon=True)
    relay.start()
    try:
        yield f"{UNIX_PREFIX}{folder / 'socket'}"
    finally:
        process.kill()
        process.wait()
        relay.join(timeout=5)


def _own_variables(server: EnvironmentServer) -> dict[str, str]:
    """No Secret can be read here, so a variable with `valueFrom` has the value that it has in the user's shell."""
    variables = {}
    for variable in server.environment.env or ():
        if variable.value_from and variable.name not in os.environ:
            raise UserError(
                f"spec.{server.fields[0]}.env: a local run cannot read the source of {variable.name}; export it"
            )
        variables[variable.name] = os.environ[variable.name] if variable.value_from else variable.value or ""
    return variables


def _log_output(name: str, output: IO[bytes]) -> None:
    """What a model wrote may be in it, so no control character reaches the terminal."""
    with output:
        while line := output.readline(_MAX_LOG_LINE_BYTES):
            log.info("%s: %s", name, "".join(filter(str.isprintable, line.decode(errors="replace"))))
