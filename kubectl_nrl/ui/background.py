"""Keeps a page from waiting for a slow cluster: it gets the latest answer while a newer one is on its way."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nrl_api.errors import UserError

_T = TypeVar("_T")
_MOST = 128
RETRY_SECONDS = 10


@dataclass(frozen=True)
class CachedResult(Generic[_T]):
    """With neither, the first answer has not come. With both, the value is from before the error."""

    value: _T | None = None
    error: str | None = None


@dataclass
class _Slot:
    latest: CachedResult[Any]
    version: Hashable = None
    worker: threading.Thread | None = None
    answered_at: float = 0


class BackgroundCache:
    def __init__(self) -> None:
        self._slots: OrderedDict[Hashable, _Slot] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, work: Callable[[], _T], version: Hashable = None, wait: float = 1) -> CachedResult[_T]:
        """Does the work again once `version` has changed. Only the call that starts it waits, for `wait` seconds."""
        with self._lock:
            slot = self._slots.setdefault(key, _Slot(CachedResult()))
            self._slots.move_to_end(key)
            if len(self._slots) > _MOST:
                self._slots.popitem(last=False)
            if not _is_due(slot, version):
                return slot.latest
            slot.version = version
            slot.worker = worker = threading.Thread(target=_answer, args=(slot, work), daemon=True)
            worker.start()
        worker.join(wait)
        return slot.latest

    def peek(self, key: Hashable) -> CachedResult[Any]:
        """The latest answer, without starting any work."""
        slot = self._slots.get(key)
        return slot.latest if slot else CachedResult()


def every(seconds: float) -> int:
    """A version that changes so often."""
    return int(time.monotonic() / seconds)


def unexpected(error: Exception) -> str:
    """What a page says of an exception that is a fault of nrl's."""
    return f"nrl failed with {error!r}; the terminal has the traceback"


def _is_due(slot: _Slot, version: Hashable) -> bool:
    if slot.worker is None:
        return True
    retry = slot.latest.error is not None and time.monotonic() - slot.answered_at > RETRY_SECONDS
    return not slot.worker.is_alive() and (retry or slot.version != version)


def _answer(slot: _Slot, work: Callable[[], object]) -> None:
    try:
        slot.latest = CachedResult(work())
    except (UserError, OSError) as error:
        slot.latest = CachedResult(slot.latest.value, str(error))
    except Exception as error:
        slot.latest = CachedResult(slot.latest.value, unexpected(error))
        raise
    finally:
        slot.answered_at = time.monotonic()
