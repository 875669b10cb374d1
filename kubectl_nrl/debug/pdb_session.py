"""This terminal's end of a pdb session with a paused process. `nrl_pod.debugger.client` is the other end.

The process sends JSON lines: `say` is text to print, `ask` requests a line of input, and `end` closes the session.
"""

import json
import os
import select
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.output import terminal
from nrl_api.protocol.channel import Channel
from nrl_api.status import Pause
from nrl_pod.debugger import markers

_STDIN = 0


def describe(pause: Pause) -> str:
    """Returns a line that says which process is paused, where, and after which exception."""
    cause = f" after {pause.exception}" if pause.exception else ""
    return f"{pause.who} (process {pause.pid}) is paused at {pause.where}{cause}"


def interact(read_fd: int, write_fd: int, greeting: str) -> Object | None:
    """Connects this terminal to the process until the session ends, and returns the process's last message.

    That is empty if the connection was lost, and None if the process was not paused. A line is read only when pdb
    asks for one, so what a script has piped in beyond it is left for the next session.
    """
    partial_line = b""
    has_connected = False
    wants_input = False
    with suppress(ConnectionResetError):
        while True:
            readable, _, _ = select.select([read_fd, _STDIN] if wants_input else [read_fd], [], [])
            if read_fd not in readable:
                wants_input = False
                _send(write_fd, _read_input_line())
                continue
            data = os.read(read_fd, 2**16)
            if not data:
                break
            if not has_connected:
                terminal.note(greeting)
            has_connected = True
            *lines, partial_line = (partial_line + data).split(b"\n")
            for message in map(_parse_message, lines):
                if "end" in message:
                    return message
                terminal.say(message.get("say", ""), end="")
                wants_input = wants_input or "ask" in message
    return {} if has_connected else None


def attach_if_paused(
    prestop_folder: Path, channel: Channel, hide_progress: Callable[[], AbstractContextManager[object]]
) -> None:
    """Runs a pdb session if a process of a local run is paused.

    Nothing else could attach to the process, so leaving it paused stops the run.
    """
    if channel.stop_requested:
        return
    pauses = markers.pauses(prestop_folder)
    if not pauses:
        return
    connection = markers.call(prestop_folder, pauses[0]["pid"], "pdb")
    if not connection:
        return
    with connection, hide_progress():
        last_message = interact(connection.fileno(), connection.fileno(), describe(Pause(**pauses[0])))
    if last_message and last_message["end"] == "left":
        terminal.note("Stopping the run, since its debugger was left")
        channel.request_stop()


def _parse_message(line: bytes) -> Object:
    with suppress(ValueError):
        message = json.loads(line)
        if isinstance(message, dict):
            return message
    # The image's Python may print something of its own as it starts.
    return {"say": line.decode(errors="replace") + "\n"}


def _read_input_line() -> bytes:
    """Reads one line, byte by byte so as to take nothing beyond it. The end of the input is pdb's command `EOF`."""
    line = b""
    while not line.endswith(b"\n") and (byte := os.read(_STDIN, 1)):
        line += byte
    if not line:
        terminal.say("")
        return b"EOF\n"
    return line.removesuffix(b"\n") + b"\n"


def _send(write_fd: int, data: bytes) -> None:
    with suppress(BrokenPipeError):  # The next read shows why.
        while data:
            written = os.write(write_fd, data)
            data = data[written:]
