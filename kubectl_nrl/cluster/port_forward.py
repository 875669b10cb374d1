"""Forwards a pod's port to this machine's loopback address, with `kubectl port-forward`."""

import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from kubectl_nrl.cluster.kubectl import Kubectl
from nrl_api.errors import UserError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class PortForward:
    """A running `kubectl port-forward`."""

    port: int  # On this machine.
    kubectl_output: Iterator[str]

    def wait(self) -> NoReturn:
        """Blocks until Ctrl-C, or until the connection is lost, which is an error."""
        last_line = "".join(deque(self.kubectl_output, maxlen=1))
        reason = last_line.removeprefix("error: ").strip()
        raise UserError(f"the port is no longer forwarded, as when the run has ended ({reason})")


@contextmanager
def forward_port(kubectl: Kubectl, pod: str, remote_port: int, local_port: int) -> Iterator[PortForward]:
    """Forwards the port for the length of the context. If `local_port` is 0, kubectl takes a free one."""
    ports = f"{local_port or ''}:{remote_port}"
    command = kubectl.command("port-forward", f"--address={LOOPBACK}", f"pod/{pod}", ports)
    with (
        _exiting_on_sigterm(),
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        try:
            assert process.stdout
            yield PortForward(_read_local_port(process.stdout, local_port), process.stdout)
        finally:
            process.terminate()


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Lets SIGTERM run the clean-up, or kubectl would outlive us. Only the main thread may set a handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _read_local_port(lines: Iterator[str], requested_port: int) -> int:
    output = ""
    for line in lines:
        if match := re.match(r"Forwarding from [\d.]+:(\d+)", line):
            return int(match[1])
        output += line
    if "unable to listen" in output.lower():
        raise UserError(
            f"--port: cannot listen on port {requested_port} of this machine; choose another, or 0 for a free one"
        )
    raise UserError(f"cannot forward a port: {output.removeprefix('error: ')}")
