"""Forwards a pod's port to this machine's loopback address, with `kubectl port-forward`."""

import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NoReturn

from kubectl_nrl.cluster.kubectl import Kubectl
from nrl_api.errors import UserError

LOOPBACK = "127.0.0.1"
_EXIT_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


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
        exiting_on_signals(),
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
def exiting_on_signals() -> Iterator[None]:
    """Lets SIGTERM and a closed terminal run the clean-up. Only the main thread may set a handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in _EXIT_SIGNALS if is_main_thread else ():
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                previous_handler = signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, previous_handler)
        yield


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
