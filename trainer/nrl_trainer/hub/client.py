"""Pins each repository of the hub to one commit for a whole run, and retries requests during an outage."""

import logging
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import one_line
from nrl_trainer import failures
from nrl_trainer.hub import download_progress
from nrl_trainer.hub.download_progress import OnDownload

log = logging.getLogger(__name__)
T = TypeVar("T")
COMMIT = re.compile(r"[0-9a-f]{40}")
_RETRY_WAITS = (5, 15, 45, 90, 180)  # Seconds. Together they outlast the five minutes of the hub's rate limits.
_TRANSFER_FUNCTIONS = ("http_get", "xet_get")  # In these, huggingface_hub moves the bytes of a file.


class HubOutage(RetryableError):
    """The hub could not serve a request that it may serve later."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Cause.STORAGE)


@dataclass(frozen=True)
class Repository:
    """A model or a data set, as the spec names it."""

    kind: Literal["model", "dataset"]
    name: str
    revision: str | None = None

    @property
    def key(self) -> str:
        """The name in a run's records. It has the revision, so that a spec with another one gets another commit."""
        return f"{self.kind}s/{self.name}" + (f"@{self.revision}" if self.revision else "")

    @property
    def blob_folder(self) -> Path:
        """The folder of the hub's cache into which its files are downloaded."""
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"{self.kind}s/{self.name}".replace("/", "--"), "blobs").expanduser()


class HubClient:
    """Keeps each repository at one commit: that of an earlier attempt, or else the first that this attempt finds."""

    def __init__(self, earlier_commits: Mapping[str, str] | None = None, on_download: OnDownload | None = None) -> None:
        self._earlier_commits = dict(earlier_commits or {})
        self._on_download = on_download or (lambda name, received: None)
        self.commits: dict[str, str] = {}  # Those that this attempt uses, by the keys of their repositories.

    def commit_of(self, repository: Repository) -> str | None:
        """Returns the commit to which the repository is pinned, or None if it is not pinned yet."""
        return self.commits.get(repository.key) or self._earlier_commits.get(repository.key)

    def pin(self, repository: Repository, commit: str) -> None:
        self.commits[repository.key] = commit

    def request(self, repository: Repository, call: Callable[[], T]) -> T:
        """Retries `call` while the hub is overloaded. Raises HubOutage if it stays so, or cannot be reached."""
        from huggingface_hub import constants

        waits = iter(_RETRY_WAITS)
        on_growth = partial(self._on_download, repository.name)
        while True:
            try:
                with (
                    _recording_statuses() as statuses,
                    download_progress.watching(repository.blob_folder, on_growth),
                ):
                    return call()
            except Exception as error:
                if constants.HF_HUB_OFFLINE:
                    raise
                fault = _transient_fault(error, list(statuses.values()))
                if not fault and not any(map(failures.is_outage, _causes_and_contexts(error))):
                    raise
                if not fault:  # The hub cannot be reached. Without any network, a local run should say so at once.
                    raise HubOutage(one_line(str(error), 300)) from error
                seconds = next(waits, None)
                if seconds is None:
                    raise HubOutage(fault) from error
            log.warning("Will ask for %s again in %d s, since %s", repository.name, seconds, fault)
            time.sleep(seconds)


@contextmanager
def _recording_statuses() -> Iterator[dict[str, int]]:
    """Records the last status for each URL. `datasets` turns many a 429 into "no such file", and drops the cause."""
    from huggingface_hub import get_session

    statuses: dict[str, int] = {}

    def record(response: Any) -> None:
        statuses[str(response.request.url)] = response.status_code

    hooks = get_session().event_hooks["response"]
    hooks.append(record)
    try:
        yield statuses
    finally:
        hooks.remove(record)


def _transient_fault(error: BaseException, statuses: list[int]) -> str | None:
    """Returns what went wrong, if the hub was reached and may do better in a moment."""
    causes = list(_causes_and_contexts(error))
    raised_statuses = list(filter(None, map(_status_of, causes)))
    for status in [*statuses, *raised_statuses]:
        if status in (408, 429) or status >= 500:
            return f"the hub answered with status {status}"
    if not raised_statuses and any(map(_is_broken_transfer, causes)):
        return one_line(f"the transfer broke off: {error}", 300)
    return None


def _status_of(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)


def _is_broken_transfer(error: BaseException) -> bool:
    """Whether the error arose in a transfer. The traceback must tell, as Xet's client gives no status or error type."""
    if isinstance(error, OSError) and error.errno:  # A fault of this machine, such as a full disk.
        return False
    return any(frame.f_code.co_name in _TRANSFER_FUNCTIONS for frame, _ in traceback.walk_tb(error.__traceback__))


def _causes_and_contexts(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, and all that led to it, also where `from None` hides that."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__
