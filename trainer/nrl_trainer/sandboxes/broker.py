"""The server in the driver that hands a run's sandbox pods to all of the run's processes.

    PodPool ── {key, image} ──────────────▶ broker ◀── the roster ── operator
            ◀── {sandbox} or {error} ──────        ─── the demand ──▶
            ── `broken`, to get another ──▶

A lease lasts as long as its connection, so the kernel ends it when its holder dies. Commands go straight to the pod.
All state belongs to one event loop. Only the checks of new pods run in other threads.
"""

import asyncio
import hmac
import json
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass

from nrl_api.errors import UserError
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.sandbox_pods import ReadySandbox, SandboxDemand, SandboxRoster
from nrl_trainer.sandboxes.pod_slots import LeaseRequest, PodUse, SlotTable

log = logging.getLogger(__name__)
BROKEN = b"broken\n"
_TICK_SECONDS = 0.1
_GREETING_SECONDS = 30
_MAX_CHECKS = 64  # At a time.
_BACKLOG = 4096
_KEEPALIVE_SECONDS = 5


@dataclass(frozen=True)
class CheckResult:
    """What the check of a new pod has found."""

    error: str | None = None  # Why the pod must not be leased.
    is_fatal: bool = False  # Whether the attempt must not begin on a cluster that has such a pod.


class Broker:
    """Serves leases from the pods that the operator lists, each once `check` has passed it."""

    def __init__(
        self, channel: Channel, table: SlotTable, address: str, check: Callable[[ReadySandbox], CheckResult]
    ) -> None:
        self.key = secrets.token_hex(16)
        self._channel = channel
        self._table = table
        self._check = check
        self._listener = listen(address, port=0)
        self.port: int = self._listener.getsockname()[1]
        self._roster: SandboxRoster | None = None
        self._demand = SandboxDemand()
        self._answers: dict[LeaseRequest, asyncio.Future[ReadySandbox | str]] = {}
        self._checks: dict[str, Future[CheckResult]] = {}  # By the pod's UID.
        self._is_serving = Future[None]()

    def start(self) -> None:
        """Returns once the first pods are checked. Raises a UserError if they show that the run cannot go on."""
        threading.Thread(target=asyncio.run, args=(self._serve(),), name="sandbox broker", daemon=True).start()
        self._is_serving.result()

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._serve_client, sock=self._listener, backlog=_BACKLOG)
        with closing(server):
            while True:
                try:
                    self._tick()
                except OSError as error:  # The node's disk is full. The pods that there are go on serving.
                    log.debug("Cannot exchange messages with the operator: %s", error)
                await asyncio.sleep(_TICK_SECONDS)

    def _tick(self) -> None:
        roster = self._channel.sandbox_roster.read()
        if roster and roster is not self._roster:
            self._roster = roster
            self._table.update(roster)
        self._finish_checks()
        self._start_checks()
        for request, reason in self._table.expire(time.monotonic()):
            self._answers.pop(request).set_result(reason)
        self._assign()
        if not self._is_serving.done():
            self._report_start()
        demand = self._table.demand()
        if demand != self._demand:
            self._channel.sandbox_demand.write(demand)
            self._demand = demand

    def _start_checks(self) -> None:
        for sandbox in self._table.pods(PodUse.UNCHECKED):
            if sandbox.uid not in self._checks and len(self._checks) < _MAX_CHECKS:
                result = self._checks[sandbox.uid] = Future()
                # An executor's threads would hold up the end of the process.
                threading.Thread(target=self._run_check, args=(sandbox, result), daemon=True).start()

    def _run_check(self, sandbox: ReadySandbox, result: Future[CheckResult]) -> None:
        result.set_result(self._check(sandbox))

    def _finish_checks(self) -> None:
        for uid in [uid for uid, check in self._checks.items() if check.done()]:
            result = self._checks.pop(uid).result()
            if result.error and result.is_fatal and not self._is_serving.done():
                self._is_serving.set_exception(UserError(result.error))
            self._table.checked(uid, result.error, time.monotonic())

    def _report_start(self) -> None:
        if self._table.pods(PodUse.IDLE) and not self._table.pods(PodUse.UNCHECKED):
            self._is_serving.set_result(None)
        elif reason := self._table.failures(time.monotonic()).get(None):
            self._is_serving.set_exception(UserError(f"spec.sandbox: no sandbox can be used: {reason}"))

    def _assign(self) -> None:
        for request, sandbox in self._table.assign(time.monotonic()):
            self._answers.pop(request).set_result(sandbox)

    async def _serve_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Anything may connect, such as a sandbox whose isolation is being tested.
        with closing(writer), suppress(OSError, ValueError, LookupError, TypeError):
            _detect_vanishing(writer)
            greeting = json.loads(await asyncio.wait_for(reader.readline(), _GREETING_SECONDS))
            if not hmac.compare_digest(greeting["key"], self.key):
                return
            request = LeaseRequest(greeting["image"], arrived_at=time.monotonic())
            while await self._lease(request, reader, writer):
                pass

    async def _lease(self, request: LeaseRequest, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Answers the request, and waits for the end of its lease. Returns whether the client wants another pod."""
        answer = self._answers[request] = asyncio.get_running_loop().create_future()
        next_line = asyncio.create_task(_read_line(reader))
        self._table.enqueue(request)
        self._assign()
        await asyncio.wait([answer, next_line], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            del self._answers[request]
            self._table.cancel(request)
            return False

        result = answer.result()
        message = {"error": result} if isinstance(result, str) else {"sandbox": result.document()}
        writer.write(json.dumps(message).encode() + b"\n")
        is_broken = await next_line == BROKEN
        if isinstance(result, str):
            return False
        self._table.release(result, broken=is_broken)
        self._assign()
        return is_broken


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=_BACKLOG)


async def _read_line(reader: asyncio.StreamReader) -> bytes:
    """Returns the next line, or nothing if the connection has ended in any way."""
    with suppress(OSError, ValueError):
        return await reader.readline()
    return b""


def _detect_vanishing(writer: asyncio.StreamWriter) -> None:
    """Has the kernel end the connection in half a minute if the client's node dies."""
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 30_000)
