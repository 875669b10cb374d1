"""Keeps the web UI from waiting for a slow cluster: a page gets the cached result while a thread fetches a newer one.

Each key has at most one thread at a time. A fetch that fails keeps the older value, and is retried after a while.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nrl_api.errors import UserError

_T = TypeVar("_T")
_MAX_ENTRIES = 128
_RETRY_SECONDS = 10


@dataclass(frozen=True)
class CachedResult(Generic[_T]):
    """The latest outcome of a fetch.

    With neither a value nor an error, the first fetch has not finished. With both, the value is from before the error.
    """

    value: _T | None = None
    error: str | None = None


@dataclass
class _Entry:
    result: CachedResult[Any]
    version: Hashable = None
    thread: threading.Thread | None = None
    finished_at: float = 0

    def needs_refresh(self, version: Hashable) -> bool:
        if self.thread is None:
            return True
        retry_is_due = self.result.error is not None and time.monotonic() - self.finished_at > _RETRY_SECONDS
        return not self.thread.is_alive() and (retry_is_due or self.version != version)

    def refresh(self, fetch: Callable[[], object]) -> None:
        try:
            self.result = CachedResult(fetch())
        except (UserError, OSError) as error:
            self.result = CachedResult(self.result.value, str(error))
        except Exception as error:
            self.result = CachedResult(self.result.value, describe_crash(error))
            raise
        finally:
            self.finished_at = time.monotonic()


class BackgroundCache:
    """A least-recently-used cache whose values are fetched in background threads."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self, key: Hashable, fetch: Callable[[], _T], version: Hashable = None, wait: float = 1
    ) -> CachedResult[_T]:
        """Returns the latest result, and fetches it again if `version` has changed.

        Only the call that starts a fetch waits for it, for up to `wait` seconds.
        """
        with self._lock:
            entry = self._entries.setdefault(key, _Entry(CachedResult()))
            self._entries.move_to_end(key)
            if len(self._entries) > _MAX_ENTRIES:
                self._entries.popitem(last=False)
            if not entry.needs_refresh(version):
                return entry.result
            thread = threading.Thread(target=entry.refresh, args=(fetch,), daemon=True)
            entry.version = version
            entry.thread = thread
            thread.start()
        thread.join(wait)
        return entry.result

    def peek(self, key: Hashable) -> CachedResult[Any]:
        """Returns the latest result, without starting a fetch."""
        entry = self._entries.get(key)
        return entry.result if entry else CachedResult()


def every(seconds: float) -> int:
    """Returns a cache version that changes once in so many seconds."""
    return int(time.monotonic() / seconds)


def describe_crash(error: Exception) -> str:
    """Returns what the web UI says of an exception that is a bug in nrl."""
    return f"nrl failed with {error!r}; the terminal has the traceback"
