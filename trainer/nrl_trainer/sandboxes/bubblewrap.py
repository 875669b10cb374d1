"""The pool of sandboxes on this machine, for `--local` and `kubectl nrl score`.

    acquire, in any process ── connects ──▶ the owner's Unix socket, whose queue keeps the order
                                                │ the dispatcher's thread passes the connection on
                                                ▼
                                            a free agent, in its bubblewrap

The client then talks with the agent directly. The agent tells the dispatcher when it is free again. All agents are
children of the dispatcher's thread, and the kernel kills them when that ends.
"""

import atexit
import contextlib
import logging
import os
import re
import secrets
import selectors
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nrl_api.errors import UserError, one_line
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_pod.sandbox import wire
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.sandboxes import bubblewrap_command, client

log = logging.getLogger(__name__)

_SPARE_AGENTS = 4  # So many are kept free, as far as `size` allows. A large pool grows only as it is used.
_LEASE_TRIES = 3
_START_SECONDS = 60
_RETRY_SECONDS = 1
_QUEUE_LENGTH = 4096
_CREDENTIALS = struct.Struct("iII")
_NEEDS = "code that a model wrote runs only in a sandbox, which on this machine needs bubblewrap"
_APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


def require_bubblewrap() -> None:
    """Raises a UserError with the remedy, unless an agent starts in bubblewrap on this machine."""
    if sys.platform != "linux":
        raise UserError(f"{_NEEDS}, and so Linux; use a Linux virtual machine, or run on a cluster")
    if not shutil.which("bwrap"):
        raise UserError(f"{_NEEDS}; install it, as with `sudo apt install bubblewrap` or `sudo dnf install bubblewrap`")
    try:
        agent = _Agent.start(SandboxPoolSpec())
    except OSError as error:
        raise UserError(f"{_NEEDS}, which cannot be started: {error}; {_remedy()}") from None
    try:
        agent.control.settimeout(_START_SECONDS)
        while (message := agent.receive()) != wire.READY:
            if not message:
                raise UserError(f"{_NEEDS}, which failed: {one_line(agent.last_words, 300)}; {_remedy()}")
    finally:
        agent.stop()


def _remedy() -> str:
    if _APPARMOR_SWITCH.exists() and _APPARMOR_SWITCH.read_text().strip() == "1":
        return (
            "AppArmor keeps it from making user namespaces, so give /usr/bin/bwrap a profile that allows `userns`, "
            "or run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
        )
    if Path("/.dockerenv").exists() or Path("/run/.containerenv").exists():
        return (
            "run outside this container, or start it with `--security-opt seccomp=unconfined "
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`"
        )
    return "it needs user namespaces, which `sudo sysctl user.max_user_namespaces=15000` allows, and a Python in /usr"


class BubblewrapPool:
    """A `SandboxPool`. Its sandboxes last until `close`, or until the process that made it ends."""

    def __init__(self, settings: SandboxPoolSpec) -> None:
        require_bubblewrap()
        self._settings = settings
        self._address = f"\0nrl-sandboxes-{secrets.token_hex(16)}"  # An abstract name, so that no file is left.
        self._dispatcher: _Dispatcher | None = _Dispatcher(settings, self._address)
        atexit.register(self.close)
        if settings.image_column:
            log.warning(
                "sandbox.imageColumn has no effect on this machine: every sandbox has this machine's programs, "
                "and not those of its row's image. Run on a cluster to use the images."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dispatcher": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def acquire(self, image: str | None = None) -> client.AgentSandbox:
        """Waits for a free sandbox. No `image` can be honoured here, which the pool has said at its start."""
        for _ in range(_LEASE_TRIES - 1):
            with contextlib.suppress(InfrastructureFault):  # The agent may have ended just as it got our connection.
                return self._lease()
        return self._lease()

    def close(self) -> None:
        """Ends all sandboxes. In a copy of the pool it does nothing."""
        atexit.unregister(self.close)
        if self._dispatcher:
            self._dispatcher.stop()

    def _lease(self) -> client.AgentSandbox:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        if connection.connect_ex(self._address) or not _is_trusted(connection):
            connection.close()
            raise InfrastructureFault("the pool of sandboxes is closed, or the process that made it has ended")
        return client.lease(connection, "the sandbox", self._settings)


@dataclass(eq=False)
class _Agent:
    """An agent's process, and the socket that is its stdin, stdout and stderr."""

    process: "subprocess.Popen[bytes]"
    control: socket.socket
    last_words: str = ""

    @classmethod
    def start(cls, settings: SandboxPoolSpec) -> Self:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
            process = bubblewrap_command.start_agent(settings, ["--from-stdin"], **streams)
            on_failure.pop_all()
        return cls(process, ours)

    def receive(self) -> bytes:
        """Returns READY, some of the agent's output, or nothing if it has ended."""
        try:
            message = self.control.recv(4096)
        except OSError:
            return b""
        if message != wire.READY:
            self.last_words = (self.last_words + message.decode(errors="replace"))[-2000:]
        return message

    def stop(self) -> None:
        self.control.close()
        # The group, since a bubblewrap that is killed as it starts would leave its child waiting.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class _Dispatcher:
    """The thread that starts agents, and gives each waiting connection to a free one."""

    def __init__(self, settings: SandboxPoolSpec, address: str) -> None:
        self._settings = settings
        self._owner = os.getpid()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen(_QUEUE_LENGTH)
        self._listener.setblocking(False)
        self._stop_signal, self._stop_sender = os.pipe()
        self._stop_lock = threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._stop_signal, selectors.EVENT_READ)
        self._agents: set[_Agent] = set()
        self._starting: set[_Agent] = set()
        self._free: deque[_Agent] = deque()
        self._next_start_at = 0.0
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="bubblewrap", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with self._stop_lock:
            if self._is_stopped or os.getpid() != self._owner:
                return
            self._is_stopped = True
            os.write(self._stop_sender, b"+")
            self._thread.join()
            os.close(self._stop_signal)
            os.close(self._stop_sender)

    def _run(self) -> None:
        try:
            while not self._is_stopped:
                self._start_spares()
                self._wait_and_dispatch()
        finally:
            self._listener.close()
            self._selector.close()
            for agent in self._agents:
                agent.stop()

    def _start_spares(self) -> None:
        while len(self._agents) < self._settings.size and len(self._free) + len(self._starting) < _SPARE_AGENTS:
            if time.monotonic() < self._next_start_at:
                return
            try:
                agent = _Agent.start(self._settings)
            except OSError as error:
                self._on_failed_start(str(error))
                return
            self._agents.add(agent)
            self._starting.add(agent)
            self._selector.register(agent.control, selectors.EVENT_READ, agent)

    def _wait_and_dispatch(self) -> None:
        # Without a free agent, connections stay in the listener's queue.
        is_listening = self._listener in self._selector.get_map()
        if self._free and not is_listening:
            self._selector.register(self._listener, selectors.EVENT_READ)
        elif is_listening and not self._free:
            self._selector.unregister(self._listener)
        for key, _ in self._selector.select(_RETRY_SECONDS):
            if key.data:
                self._on_message(key.data)
        while self._free and (connection := self._accept()):
            with connection, contextlib.suppress(OSError):  # If the agent has just ended, the client tries again.
                if _is_trusted(connection):
                    socket.send_fds(self._free.popleft().control, [b"+"], [connection.fileno()])

    def _accept(self) -> socket.socket | None:
        try:
            return self._listener.accept()[0]
        except OSError:
            return None

    def _on_message(self, agent: _Agent) -> None:
        message = agent.receive()
        if message == wire.READY and agent not in self._free:
            self._starting.discard(agent)
            self._free.append(agent)
        elif not message:
            self._selector.unregister(agent.control)
            self._agents.remove(agent)
            agent.stop()
            if agent in self._free:
                self._free.remove(agent)
            if agent in self._starting:
                self._starting.remove(agent)
                self._on_failed_start(agent.last_words)
            else:
                log.info("A sandbox has ended, and is replaced: %s", one_line(agent.last_words) or "it was killed")

    def _on_failed_start(self, reason: str) -> None:
        log.warning("A sandbox could not be started: %s", one_line(reason) or "it was killed")
        self._next_start_at = time.monotonic() + _RETRY_SECONDS
        if self._agents == self._starting:  # No sandbox works, so those who wait get a fault, and do not hang.
            while connection := self._accept():
                connection.close()


def _is_trusted(connection: socket.socket) -> bool:
    """Whether the peer is our user's, and in no sandbox. With `allowEgress`, programs can reach abstract sockets."""
    pid, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    try:
        return user == os.geteuid() and _namespace_depth(pid) == _namespace_depth(os.getpid())
    except OSError:  # The peer has ended.
        return False


def _namespace_depth(pid: int) -> int:
    numbers = re.search(rb"^NSpid:(.*)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    return len(numbers[1].split()) if numbers else 1
