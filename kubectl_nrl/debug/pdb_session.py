"""This terminal's end of a conversation with a paused process. `nrl_pod.debugger.client` is the other."""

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

_KEYBOARD = 0


def describe(pause: Pause) -> str:
    after = f" after {pause.exception}" if pause.exception else ""
    return f"{pause.who} (process {pause.pid}) is paused at {pause.where}{after}"


def converse(incoming: int, outgoing: int, greeting: str) -> Object | None:
    """Returns the last message, which is empty if the connection was lost. None if the process was not paused.

    A line is read only when pdb asks for one, so what a script has piped in beyond it is left for the next session.
    """
    received = b""
    heard = False
    asked = False
    with suppress(ConnectionResetError):
        while True:
            if incoming not in select.select([incoming, *[_KEYBOARD] * asked], [], [])[0]:
                asked = False
                _send(outgoing, _typed_line())
                continue
            if not (data := os.read(incoming, 2**16)):
                break
            if not heard:
                terminal.note(greeting)
            heard = True
            (*lines, received) = (received + data).split(b"\n")
            for message in map(_message, lines):
                if "end" in message:
                    return message
                terminal.say(message.get("say", ""), end="")
                asked = asked or "ask" in message
    return {} if heard else None


def attach_here(door: Path, channel: Channel, hidden: Callable[[], AbstractContextManager[object]]) -> None:
    """For a local run: if a process is paused, holds its session, with the progress bar `hidden`.

    Nothing else could attach to it, so to leave it paused is to stop the run.
    """
    found = [] if channel.stop_requested else markers.pauses(door)
    if not found or not (connection := markers.call(door, found[0]["pid"], "pdb")):
        return
    with connection, hidden():
        last = converse(connection.fileno(), connection.fileno(), describe(Pause(**found[0])))
    if last and last["end"] == "left":
        terminal.note("Stopping the run, since its debugger was left")
        channel.request_stop()


def _message(line: bytes) -> Object:
    """The image's Python may print something of its own as it starts."""
    with suppress(ValueError):
        if isinstance(message := json.loads(line), dict):
            return message
    return {"say": line.decode(errors="replace") + "\n"}


def _typed_line() -> bytes:
    line = b""
    while not line.endswith(b"\n") and (byte := os.read(_KEYBOARD, 1)):
        line += byte
    if not line:
        terminal.say("")
    return line.removesuffix(b"\n") + b"\n" if line else b"EOF\n"


def _send(descriptor: int, data: bytes) -> None:
    with suppress(BrokenPipeError):  # The next read shows why.
        while data:
            data = data[os.write(descriptor, data) :]
