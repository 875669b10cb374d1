"""An attempt's dealings with the hub: which commit it takes of each repository, and how it bears an outage."""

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
_RETRY_WAITS = (5, 15, 45, 90, 180)  # In seconds. Together they outlast the five minutes of the hub's rate limits.
_TRANSFER_FUNCTIONS = ("http_get", "xet_get")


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
        """Its name in a run's records. It has the revision, so that a spec with another one gets another commit."""
        return f"{self.kind}s/{self.name}" + (f"@{self.revision}" if self.revision else "")

    @property
    def blobs(self) -> Path:
        """The folder of the hub's cache into which its files are downloaded."""
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"{self.kind}s/{self.name}".replace("/", "--"), "blobs").expanduser()


class HubClient:
    """Keeps each repository at one commit: that of an earlier attempt, or else the first that this attempt finds."""

    def __init__(self, earlier: Mapping[str, str] | None = None, on_download: OnDownload | None = None) -> None:
        self._earlier = dict(earlier or {})
        self._on_download = on_download or (lambda name, received: None)
        self.commits: dict[str, str] = {}  # Of the repositories that this attempt uses, by their keys.

    def commit_of(self, repository: Repository) -> str | None:
        """None until the repository is pinned."""
        return self.commits.get(repository.key) or self._earlier.get(repository.key)

    def pin(self, repository: Repository, commit: str) -> None:
        self.commits[repository.key] = commit

    def request(self, repository: Repository, call: Callable[[], T]) -> T:
        """Makes `call` again while the hub is overloaded. Raises HubOutage if it stays so, or cannot be reached."""
        from huggingface_hub import constants

        waits = iter(_RETRY_WAITS)
        while True:
            try:
                with (
                    _last_statuses() as statuses,
                    download_progress.watching(repository.blobs, partial(self._on_download, repository.name)),
                ):
                    return call()
            except Exception as error:
                if constants.HF_HUB_OFFLINE:
                    raise
                fault = _passing_fault(error, list(statuses.values()))
                if not fault and not any(map(failures.is_outage, _causes_and_contexts(error))):
                    raise
                # Without any network, a local run should say so at once.
                if not fault or (seconds := next(waits, None)) is None:
                    raise HubOutage(fault or one_line(str(error), 300)) from error
            log.warning("Will ask for %s again in %d s, since %s", repository.name, seconds, fault)
            time.sleep(seconds)


@contextmanager
def _last_statuses() -> Iterator[dict[str, int]]:
    """The hub's last answer for each URL. `datasets` turns many a 429 into "no such file", and drops the cause."""
    from huggingface_hub import get_session

    statuses: dict[str, int] = {}

    def note(response: Any) -> None:
        statuses[str(response.request.url)] = response.status_code

    hooks = get_session().event_hooks["response"]
    hooks.append(note)
    try:
        yield statuses
    finally:
        hooks.remove(note)


def _passing_fault(error: BaseException, statuses: list[int]) -> str | None:
    """What went wrong, if the hub was reached and may do better in a moment."""
    links = list(_causes_and_contexts(error))
    raised = [status for link in links if (status := getattr(getattr(link, "response", None), "status_code", None))]
    for status in [*statuses, *raised]:
        if status in (408, 429) or status >= 500:
            return f"the hub answered with status {status}"
    if not raised and any(map(_is_broken_transfer, links)):
        return one_line(f"the transfer broke off: {error}", 300)
    return None


def _is_broken_transfer(error: BaseException) -> bool:
    """Xet's client is not Python's, and gives neither a status nor a type of error that would tell."""
    if isinstance(error, OSError) and error.errno:  # A fault of this machine, such as a full disk.
        return False
    return any(frame.f_code.co_name in _TRANSFER_FUNCTIONS for frame, _ in traceback.walk_tb(error.__traceback__))


def _causes_and_contexts(error: BaseException) -> Iterator[BaseException]:
    """The error, and all that led to it, also where `from None` hides that."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__
