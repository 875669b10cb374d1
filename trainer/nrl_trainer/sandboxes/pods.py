"""The pool of sandboxes on a cluster, whose pods the operator makes. The driver's `Broker` hands them out."""

import json
import logging
import re
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ray.util import get_node_ip_address

from nrl_api.errors import one_line
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import WarningRaised
from nrl_api.protocol.job_config import JobConfig
from nrl_api.protocol.sandbox_pods import AGENT_PORT, IMAGE_PATTERN, ReadySandbox
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.sandboxes import client
from nrl_trainer.sandboxes.broker import BROKEN, Broker
from nrl_trainer.sandboxes.client import AgentSandbox, SandboxBusy
from nrl_trainer.sandboxes.pod_isolation import IsolationCheck
from nrl_trainer.sandboxes.pod_slots import SlotTable
from nrl_trainer.sandboxes.protocol import Sandbox

log = logging.getLogger(__name__)
_BROKER_SECONDS = 30
_BUSY_SECONDS = 3  # The agent may learn a moment later than the broker that its last client has died.
_MIN_FAILING_SECONDS = 120  # With more broken pods in a row than the pool has, this ends a request.


def start_pool(job_config: JobConfig) -> "PodPool":
    """Starts the broker of `spec.sandbox_pool` in the driver, for as long as this process lives.

    It returns once the first pods have passed their test of isolation, and otherwise raises a UserError. So call it
    before any model is loaded.
    """
    settings = job_config.spec.sandbox_pool
    assert settings
    channel = Channel(Path(job_config.channel), job_config.attempt)
    address = get_node_ip_address()

    def warn(message: str) -> None:
        log.warning(message)
        channel.send(WarningRaised(concern="IsolationUnenforced", message=message))

    channel.send(WarningRaised(concern="IsolationUnenforced"))  # It clears what an earlier attempt has found.
    check = IsolationCheck(settings, address, partial(_connect, settings), warn)
    # A request gives up before the watchdog does, which could only say that the run has stalled.
    patience_seconds = job_config.spec.deadlines.stall_seconds / 2
    broker = Broker(channel, SlotTable(settings.size, patience_seconds, time.monotonic()), address, check)
    broker.start()
    return PodPool(settings, address, broker.port, broker.key)


@dataclass(frozen=True)
class PodPool:
    """A `SandboxPool` that any process of the run may use."""

    settings: SandboxPoolSpec
    address: str
    port: int
    key: str = field(repr=False)

    def acquire(self, image: str | None = None) -> Sandbox:
        """Raises InfrastructureFault if no pod with that image comes up, so that this never becomes a reward."""
        row_image = self._row_image(image)
        with ExitStack() as on_failure:
            try:
                broker = on_failure.enter_context(socket.create_connection((self.address, self.port), _BROKER_SECONDS))
                broker.settimeout(None)
                broker.sendall(json.dumps({"key": self.key, "image": row_image}).encode() + b"\n")
                with broker.makefile("rb") as answers:
                    sandbox = self._first_that_works(broker, answers, row_image)
            except OSError as error:
                raise InfrastructureFault(f"the driver's pool of sandboxes cannot be reached: {error}") from None
            on_failure.pop_all()
        return sandbox

    def _row_image(self, image: str | None) -> str | None:
        if not image or image == self.settings.image:
            return None
        if not self.settings.image_column:
            raise InfrastructureFault("a sandbox with an image of its own needs spec.sandbox.imageColumn")
        if not isinstance(image, str) or not re.fullmatch(IMAGE_PATTERN, image):
            raise InfrastructureFault(f"spec.sandbox.imageColumn: {one_line(repr(image), 200)} is no image's name")
        return image

    def _first_that_works(self, broker: socket.socket, answers: BinaryIO, row_image: str | None) -> AgentSandbox:
        failure_times: list[float] = []
        while True:
            pod = _next_pod(answers, row_image)
            try:
                return _connect(self.settings, pod, on_close=partial(_end_lease, broker))
            except InfrastructureFault:
                failure_times.append(time.monotonic())
                has_tried_all = len(failure_times) > 2 * self.settings.size
                if has_tried_all and failure_times[-1] - failure_times[0] > _MIN_FAILING_SECONDS:
                    raise
            broker.sendall(BROKEN)


def _next_pod(answers: BinaryIO, row_image: str | None) -> ReadySandbox:
    line = answers.readline()
    if not line.endswith(b"\n"):
        raise ConnectionError("it closed the connection")
    answer = json.loads(line)
    if "error" not in answer:
        return ReadySandbox.model_validate(answer["sandbox"])
    if row_image:
        raise InfrastructureFault(f"spec.sandbox.imageColumn: no sandbox with {row_image} came up: {answer['error']}")
    raise InfrastructureFault(f"spec.sandbox: no sandbox came up: {answer['error']}")


def _connect(settings: SandboxPoolSpec, pod: ReadySandbox, on_close: Callable[[], None] | None = None) -> AgentSandbox:
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return client.connect(pod.address, AGENT_PORT, settings, key=pod.uid, on_close=on_close)
        except SandboxBusy:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def _end_lease(broker: socket.socket) -> None:
    """Also shuts the connection down, since a forked child may hold a copy of it."""
    with broker, suppress(OSError):
        broker.shutdown(socket.SHUT_RDWR)
