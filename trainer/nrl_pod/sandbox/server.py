"""Grants one lease at a time, and resets the sandbox after each."""

from __future__ import annotations

import argparse
import array
import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Coroutine
from typing import Any

from . import confinement, processes, wire
from .confinement import Limits, Unsafe
from .lease import TUNNEL_PORTS, Lease, Setup, accept, readable
from .reset import Baseline

_HANDSHAKE_SECONDS = 30
_MAX_HANDSHAKES = 256
# In a pod, programs compete for its share of the CPU only with the agent, which must stay ahead of them.
_POD_NICENESS = 10
_KEEPALIVE_SECONDS = 5
_VANISHED_SECONDS = 25


class Server:
    """The sandbox is free, leased or being reset. A client that comes during a reset waits for its end."""

    def __init__(self, setup: Setup, baseline: Baseline, has_filter: bool) -> None:
        self._setup = setup
        self._baseline = baseline
        self._has_filter = has_filter
        self._key = os.environ.pop(wire.KEY_VARIABLE, "").encode()  # Programs inherit what is left.
        self._is_leased = False
        self._is_free = asyncio.Event()
        self._is_free.set()

    async def serve_port(self, listener: socket.socket) -> None:
        """Serves those who connect, until the sandbox cannot be reset."""
        failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        clients: set[asyncio.Task[None]] = set()

        def on_done(task: asyncio.Task[None]) -> None:
            clients.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and not failure.done():
                failure.set_exception(error)

        async def accept_clients() -> None:
            while True:
                client = await accept(listener)
                if self._is_leased or len(clients) > _MAX_HANDSHAKES:
                    _refuse(client)
                    continue
                _detect_vanishing(client)
                start(self._serve_client(client))

        def start(coroutine: Coroutine[Any, Any, None]) -> None:
            task = asyncio.ensure_future(coroutine)
            clients.add(task)
            task.add_done_callback(on_done)

        start(accept_clients())
        await failure

    async def serve_pool(self, pool: socket.socket) -> None:
        """Serves the connections that a bubblewrap pool passes on, until the pool is gone."""
        while True:
            pool.send(wire.READY)
            await readable(pool)
            descriptors = array.array("i")
            _, ancillary, _, _ = pool.recvmsg(1, socket.CMSG_SPACE(descriptors.itemsize))
            if not ancillary:
                return
            descriptors.frombytes(ancillary[0][2])
            client = socket.socket(fileno=descriptors[0])
            client.setblocking(False)
            await self._serve_client(client)

    async def _serve_client(self, client: socket.socket) -> None:
        try:
            has_answered = await asyncio.wait_for(self._challenge(client), _HANDSHAKE_SECONDS)
            is_granted = has_answered and self._is_free.is_set()
            if is_granted:
                client.send(wire.GRANTED)
        except (OSError, asyncio.TimeoutError):
            is_granted = False
        if not is_granted:
            client.close()
            return

        self._is_leased = True
        self._is_free.clear()
        lease = Lease(self._setup)
        await lease.serve(client)
        self._is_leased = False
        lease.connection.abort("the lease has ended")
        await asyncio.sleep(0)  # The connection is closed now, so the client need not wait for the reset.
        if lease.is_used:
            if not self._has_filter:
                raise Unsafe("this machine has no filter of system calls, so a sandbox serves only one lease")
            await self._baseline.restore()
        self._is_free.set()

    async def _challenge(self, client: socket.socket) -> bool:
        """Returns whether the client sends back a challenge, which no program that was killed before can do."""
        await self._is_free.wait()
        challenge = os.urandom(wire.CHALLENGE_BYTES)
        client.send(wire.GREETING + challenge)
        expected = challenge + self._key
        answer = b""
        while len(answer) < len(expected):
            await readable(client)
            data = client.recv(len(expected) - len(answer))
            if not data:
                return False
            answer += data
        return answer == expected


def main(arguments: argparse.Namespace) -> None:
    try:
        writable_folders = confinement.require_sandbox(arguments.folder)
        limits = Limits(arguments.memory, arguments.disk, arguments.processes, arguments.output)
        has_filter = confinement.restrict(limits)
        asyncio.run(_serve(arguments, limits, writable_folders, has_filter))
    except Unsafe as error:
        sys.exit(f"error: {error}")


async def _serve(arguments: argparse.Namespace, limits: Limits, writable_folders: list[str], has_filter: bool) -> None:
    has_own_network = not arguments.shared_network
    niceness = 0 if arguments.from_stdin else _POD_NICENESS
    setup = Setup(limits, writable_folders, processes.Children(), niceness, has_own_network)
    if arguments.from_stdin:
        baseline = Baseline(writable_folders, TUNNEL_PORTS, has_own_network)
        await Server(setup, baseline, has_filter).serve_pool(socket.socket(fileno=os.dup(0)))
        return
    listener = _listen(arguments.host, arguments.port)
    port = listener.getsockname()[1]
    baseline = Baseline(writable_folders, [port, *TUNNEL_PORTS], has_own_network)
    print(f"Listening on port {port}", flush=True)
    await Server(setup, baseline, has_filter).serve_port(listener)


def _listen(host: str | None, port: int) -> socket.socket:
    if host is None and socket.has_dualstack_ipv6():
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server((host or "", port))
    listener.setblocking(False)
    return listener


def _refuse(client: socket.socket) -> None:
    with client, contextlib.suppress(OSError):
        client.send(wire.GREETING + wire.REFUSAL)


def _detect_vanishing(client: socket.socket) -> None:
    """Has the kernel end the connection if the client's node no longer answers."""
    with contextlib.suppress(OSError):  # The client has left already.
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_SECONDS)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _VANISHED_SECONDS // _KEEPALIVE_SECONDS)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _VANISHED_SECONDS * 1000)
