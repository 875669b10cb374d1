"""A port of a pod, on this machine's loopback."""

import re
import signal
import subprocess
import sys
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
    port: int
    lines: Iterator[str]  # kubectl's.

    def hold(self) -> NoReturn:
        """Until Ctrl-C, or else until the connection is lost."""
        last = "".join(deque(self.lines, 1)).removeprefix("error: ").strip()
        raise UserError(f"the port is no longer forwarded, as when the run has ended ({last})")


@contextmanager
def forwarded(kubectl: Kubectl, pod: str, remote: int, local: int) -> Iterator[PortForward]:
    """With `local` 0, kubectl takes a free port."""
    command = kubectl.command("port-forward", f"--address={LOOPBACK}", f"pod/{pod}", f"{local or ''}:{remote}")
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Or kubectl would outlive us.
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        try:
            assert process.stdout
            yield PortForward(_port(process.stdout, local), process.stdout)
        finally:
            process.terminate()
            signal.signal(signal.SIGTERM, before)


def _port(lines: Iterator[str], wanted: int) -> int:
    said = ""
    for line in lines:
        if found := re.match(r"Forwarding from [\d.]+:(\d+)", line):
            return int(found[1])
        said += line
    if "unable to listen" in said.lower():
        raise UserError(f"--port: cannot listen on port {wanted} of this machine; choose another, or 0 for a free one")
    raise UserError(f"cannot forward a port: {said.removeprefix('error: ')}")
