"""A process group of the trainer's first rank and the workers of all engines, apart from the groups of either side."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

_ABANDONED = "abandoned"
_LOOK_SECONDS = 0.5
_stuck: list[Any] = []  # To free a gloo group is to wait for its last call, which a lost member never answers.


@dataclass(frozen=True)
class Rendezvous:
    """The address of a store that is open already."""

    host: str
    port: int
    members: int
    timeout_seconds: int

    def abandon(self) -> None:
        """Frees the members that wait for a lost one."""
        with suppress(RuntimeError):  # The store goes with the first rank, and that frees them too.
            c10d.TCPStore(self.host, self.port, timeout=timedelta(seconds=3)).set(_ABANDONED, "")


class Broadcast:
    def __init__(self, meeting: Rendezvous, member: int, device: torch.device) -> None:
        """Returns once all members have come. Member 0 sends."""
        timeout = timedelta(seconds=meeting.timeout_seconds)
        self._store = c10d.TCPStore(meeting.host, meeting.port, timeout=timeout)
        # Here the wait can be given up, and within the library it cannot.
        self._store.add("present", 1)
        self._until(lambda: self._store.add("present", 0) == meeting.members, pause=0.01)
        store = c10d.PrefixStore("weights", self._store)
        kind: Any = c10d.ProcessGroupNCCL if device.type == "cuda" else c10d.ProcessGroupGloo
        if device.type == "cuda":
            options = kind.Options()
        else:
            # Named outright, since vLLM keeps its own groups on loopback through a variable that we would inherit.
            options = kind._Options()
            options._devices = [kind.create_device(hostname=_own_address(meeting))]
        options._timeout = timeout
        self._timeout = timeout
        self._cuda = device.type == "cuda"
        with _surviving_errors():
            self._group = kind(store, member, meeting.members, options)
        self(torch.zeros(1, device=device))  # NCCL connects on first use.

    def __call__(self, buffer: Tensor) -> None:
        options = c10d.BroadcastOptions()
        options.rootRank = 0
        work = self._group.broadcast([buffer], options)
        try:
            self._until(work.is_completed, pause=0.0002)
        except ConnectionAbortedError:
            if self._cuda:
                self._group.abort()
            else:
                _stuck.append(self._group)
            raise
        work.wait(self._timeout)  # Without a time-out, NCCL's would not raise.

    def close(self) -> None:
        """Needs no other member."""
        if self._cuda:
            self._group.abort()

    def _until(self, done: Callable[[], bool], pause: float) -> None:
        next_look = time.monotonic() + _LOOK_SECONDS
        while not done():
            if time.monotonic() > next_look:
                if self._store.check([_ABANDONED]):
                    raise ConnectionAbortedError("the broadcast was given up")
                next_look = time.monotonic() + _LOOK_SECONDS
            time.sleep(pause)


@contextmanager
def _surviving_errors() -> Iterator[None]:
    """By default, an NCCL group that loses a member ends the process. It reads this as it is made."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before = os.environ.get(name)
    os.environ[name] = "2"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _own_address(meeting: Rendezvous) -> str:
    family, *_, address = socket.getaddrinfo(meeting.host, meeting.port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # Sends nothing, but chooses the route.
        return str(probe.getsockname()[0])
