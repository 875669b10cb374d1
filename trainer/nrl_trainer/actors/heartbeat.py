"""How the ranks report each micro-batch to the driver, and how it has them give up a pass.

The driver serves a TCPStore with one key, which counts the micro-batches of the current pass that may begin.

    driver:  reset() -> "0"                       begun() -> 2      close() -> "2 closed"
    rank 0:              proceed() -> "1"   proceed() -> "2"                               proceed(): no
    rank 1:                 proceed(): yes                                 proceed(): yes  proceed(): no

The first rank to reach a micro-batch raises the count, and so decides for all. No rank waits for another, which the
stages of a pipeline could not. A closed count cannot be raised, so all ranks stop before the same micro-batch.
"""

from typing import NamedTuple

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from nrl_trainer import devices

_KEY = "micro-batches"


class Address(NamedTuple):
    """Where a TCPStore of the driver listens."""

    host: str
    port: int


class HeartbeatServer:
    """The driver's end. The store is in the driver's own process, so no hung or lost rank can block these calls."""

    def __init__(self, host: str) -> None:
        self._store = TCPStore(host, 0, is_master=True, wait_for_workers=False, timeout=devices.COLLECTIVE_TIMEOUT)
        self.address = Address(host, self._store.port)

    def reset(self) -> None:
        """Begins the count of a new pass. No rank may be in one."""
        self._store.set(_KEY, "0")
        self._store.get(_KEY)  # `set` does not wait for the server, so a rank could overtake it.

    def begun(self) -> int:
        """Returns how many micro-batches the foremost rank has begun."""
        return _count(self._store.get(_KEY))

    def close(self) -> None:
        """Lets no rank begin a micro-batch that none has begun yet."""
        value = self._store.get(_KEY)
        while not value.endswith(b"closed"):
            value = self._store.compare_set(_KEY, value.decode(), f"{_count(value)} closed")


class HeartbeatClient:
    """A rank's end. Without an address it reports to nobody, and always goes on."""

    def __init__(self, address: Address | None) -> None:
        self._store = TCPStore(*address, timeout=devices.COLLECTIVE_TIMEOUT) if address else None
        self._reached = 0

    def reset(self) -> None:
        """Begins the count of a new pass."""
        self._reached = 0

    def proceed(self) -> bool:
        """Reports that this rank has reached its next micro-batch, and returns whether it may begin it."""
        if self._store is None:
            return True
        self._reached += 1
        value = self._store.compare_set(_KEY, str(self._reached - 1), str(self._reached))
        return _count(value) >= self._reached


def _count(value: bytes) -> int:
    return int(value.split()[0])
