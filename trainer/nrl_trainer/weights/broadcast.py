"""A process group for the weight sync: the trainer's rank 0 and the workers of all engines.

It is separate from the groups of either side. An engine may die at any moment, so every wait here polls the rendezvous
store, and ends as soon as the driver has marked the group as abandoned.
"""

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
_ABANDONED_POLL_SECONDS = 0.5
# Kept for good: to free a gloo group is to wait for its last call, which a lost member never answers.
_abandoned_gloo_groups: list[Any] = []


@dataclass(frozen=True)
class Rendezvous:
    """The address of an open TCP store, at which the members of a broadcast group find each other."""

    host: str
    port: int
    members: int
    timeout_seconds: int

    def abandon(self) -> None:
        """Frees the members that wait for a lost one."""
        with suppress(RuntimeError):  # The store ends with rank 0, and that frees them too.
            c10d.TCPStore(self.host, self.port, timeout=timedelta(seconds=3)).set(_ABANDONED, "")


class BroadcastGroup:
    """One member's end of the group, over NCCL on GPUs and over gloo on CPUs. Member 0 sends."""

    def __init__(self, rendezvous: Rendezvous, member: int, device: torch.device) -> None:
        """Returns once all members have joined."""
        self._timeout = timedelta(seconds=rendezvous.timeout_seconds)
        self._is_nccl = device.type == "cuda"
        self._store = c10d.TCPStore(rendezvous.host, rendezvous.port, timeout=self._timeout)
        # The members first wait for each other here, since the wait within the library cannot be abandoned.
        self._store.add("present", 1)
        self._wait_until(lambda: self._store.add("present", 0) == rendezvous.members, poll_seconds=0.01)

        group_class: Any = c10d.ProcessGroupNCCL if self._is_nccl else c10d.ProcessGroupGloo
        if self._is_nccl:
            options = group_class.Options()
        else:
            # The address is explicit, since vLLM keeps its groups on loopback through a variable that we would inherit.
            options = group_class._Options()
            options._devices = [group_class.create_device(hostname=_local_address(rendezvous))]
        options._timeout = self._timeout
        with _nccl_errors_not_fatal():
            self._group = group_class(c10d.PrefixStore("weights", self._store), member, rendezvous.members, options)
        self.broadcast(torch.zeros(1, device=device))  # NCCL connects on first use.

    def broadcast(self, buffer: Tensor) -> None:
        """Copies member 0's `buffer` into every other member's."""
        options = c10d.BroadcastOptions()
        options.rootRank = 0
        work = self._group.broadcast([buffer], options)
        try:
            self._wait_until(work.is_completed, poll_seconds=0.0002)
        except ConnectionAbortedError:
            if self._is_nccl:
                self._group.abort()
            else:
                _abandoned_gloo_groups.append(self._group)
            raise
        work.wait(self._timeout)  # Without a time-out, NCCL's would not raise.

    def close(self) -> None:
        """Leaves the group, without waiting for any other member."""
        if self._is_nccl:
            self._group.abort()

    def _wait_until(self, is_done: Callable[[], bool], poll_seconds: float) -> None:
        next_check = time.monotonic() + _ABANDONED_POLL_SECONDS
        while not is_done():
            if time.monotonic() > next_check:
                if self._store.check([_ABANDONED]):
                    raise ConnectionAbortedError("the broadcast was given up")
                next_check = time.monotonic() + _ABANDONED_POLL_SECONDS
            time.sleep(poll_seconds)


@contextmanager
def _nccl_errors_not_fatal() -> Iterator[None]:
    """By default, an NCCL group that loses a member ends the process. A group reads the setting as it is made."""
    variable = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    previous = os.environ.get(variable)
    os.environ[variable] = "2"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[variable]
        else:
            os.environ[variable] = previous


def _local_address(rendezvous: Rendezvous) -> str:
    """This machine's address on the network over which it reaches the store."""
    family, *_, address = socket.getaddrinfo(rendezvous.host, rendezvous.port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # Sends nothing, but chooses the route.
        return str(probe.getsockname()[0])
