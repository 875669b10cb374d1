"""A process group of the trainer's first rank and the workers of all engines, apart from the groups of either side."""

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d


@dataclass(frozen=True)
class Meeting:
    """The address of a store that is open already."""

    host: str
    port: int
    members: int
    timeout_seconds: int


class Broadcast:
    def __init__(self, meeting: Meeting, member: int, device: torch.device) -> None:
        """Returns once all members have come. Member 0 sends."""
        timeout = timedelta(seconds=meeting.timeout_seconds)
        store = c10d.PrefixStore("weights", c10d.TCPStore(meeting.host, meeting.port, timeout=timeout))
        kind: Any = c10d.ProcessGroupNCCL if device.type == "cuda" else c10d.ProcessGroupGloo
        if device.type == "cuda":
            options = kind.Options()
        else:
            # Named outright, since vLLM keeps its own groups on loopback through a variable that we would inherit.
            options = kind._Options()
            options._devices = [kind.create_device(hostname=_own_address(meeting))]
        options._timeout = timeout
        self._group = kind(store, member, meeting.members, options)
        self(torch.zeros(1, device=device))  # NCCL connects on first use.

    def __call__(self, buffer: Tensor) -> None:
        options = c10d.BroadcastOptions()
        options.rootRank = 0
        self._group.broadcast([buffer], options).wait()


def _own_address(meeting: Meeting) -> str:
    family, *_, address = socket.getaddrinfo(meeting.host, meeting.port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # Sends nothing, but chooses the route.
        return str(probe.getsockname()[0])
