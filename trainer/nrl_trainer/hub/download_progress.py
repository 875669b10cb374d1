"""Reports the bytes that arrive from the hub, so that no deadline takes a slow download for a hang.

    head:    watching(cache folder) ─────────────────────────────────► DownloadReporter ─► DownloadProgress events
    worker:  watching(cache folder) ─► download_relay.py (a TCPStore) ─────┘

Progress is read from the cache folder and not from the hub's client. `datasets` offers no callback, and a process that
waits for another's download into a shared cache must count that as progress too.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import DownloadProgress
from nrl_api.protocol.job_config import JobConfig

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_EVENT_SECONDS = 5.0
_LOG_SECONDS = 60.0

# It takes a repository's name, and how many bytes of it a pod has received so far.
OnDownload = Callable[[str, int], None]


def pods_fetch_models(job_config: JobConfig) -> bool:
    """Whether each worker pod downloads the weights for itself. Without a claim it would not find the head's."""
    storage = job_config.spec.storage
    return bool(storage and storage.uri and not job_config.local)


class DownloadReporter:
    """Turns the progress of all downloads into an event every few seconds, and a line of the log every minute."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sent_at = -math.inf
        self._logged_at = -math.inf

    def __call__(self, name: str, received: int) -> None:
        now = time.monotonic()
        size = f"{received / 2**30:.1f} GiB" if received >= 2**30 else f"{received / 2**20:.0f} MiB"
        message = f"Downloading {name}: {size} so far"
        if now - self._sent_at >= _EVENT_SECONDS:
            self._sent_at = now
            with suppress(OSError):  # On a full disk, the download's own error says more.
                self._channel.send(DownloadProgress(at=datetime.now(UTC), message=message))
        if now - self._logged_at >= _LOG_SECONDS:
            self._logged_at = now
            log.info(message)


@contextmanager
def polling(poll: Callable[[], None]) -> Iterator[None]:
    """Calls `poll` from a thread, once a second."""
    finished = threading.Event()

    def keep_polling() -> None:
        while not finished.wait(_POLL_SECONDS):
            poll()

    thread = threading.Thread(target=keep_polling, name="downloads", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join(_POLL_SECONDS)  # Not for ever, since the cache's file system may hang.


@contextmanager
def watching(folder: Path, on_growth: Callable[[int], None]) -> Iterator[None]:
    """Calls `on_growth` with the bytes that `folder` has gained, whenever it has grown since the last poll."""
    start_size = _folder_size(folder)
    last_size = start_size

    def poll() -> None:
        nonlocal start_size, last_size
        size = _folder_size(folder)
        start_size = min(start_size, size)  # A transfer that breaks off removes its file.
        if size > last_size:
            on_growth(size - start_size)
        last_size = size

    with polling(poll):
        yield


def _folder_size(folder: Path) -> int:
    """Returns the bytes in the files of a folder. The holes of a file that is written out of order do not count."""
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # A finished file is renamed.
                stat = entry.stat()
                # Some FUSE file systems report no blocks.
                total += min(stat.st_size, 512 * stat.st_blocks or stat.st_size)
    return total
