"""Carries the progress of the workers' downloads to the driver. A worker that is downloading answers no call."""

import atexit
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError
from nrl_api.spec.training import Model
from nrl_trainer.actors.heartbeat import Address
from nrl_trainer.hub import download_progress
from nrl_trainer.hub.client import HubClient
from nrl_trainer.hub.download_progress import OnDownload
from nrl_trainer.node_checks import worker_checks

_KEY = "download"
_TIMEOUT = timedelta(seconds=30)


@dataclass(frozen=True)
class Download:
    """A model that a worker must fetch for itself, since its pod does not share the head's cache."""

    model: Model
    commit: str | None
    relay: Address

    def fetch(self) -> None:
        """Downloads the model. It runs in the worker."""
        with worker_checks.importing():
            from nrl_trainer.hub import models
            from nrl_trainer.models import pretrained

        pinned = {models.repository_of(self.model).key: self.commit} if self.commit else {}
        try:
            pretrained.fetch(self.model, HubClient(pinned, _RelayClient(self.relay)), weights=True)
        except UserError as error:  # The head has just read from the same files.
            raise RetryableError(str(error), Cause.STORAGE) from None


def start(host: str, on_download: OnDownload) -> Address:
    """Passes on what workers report to the address, for as long as the driver lives, since engines may join late."""
    store = TCPStore(host, 0, is_master=True, wait_for_workers=False, timeout=_TIMEOUT)
    store.set(_KEY, "")
    previous = b""

    def poll() -> None:
        nonlocal previous
        if (report := store.get(_KEY)) != previous:
            previous = report
            name, _, received = report.decode().rpartition(" ")
            on_download(name, int(received))

    stack = ExitStack()
    stack.enter_context(download_progress.polling(poll))
    atexit.register(stack.close)  # Python aborts if it ends while a thread is within a call of torch.
    return Address(host, store.port)


class _RelayClient:
    """A worker's end. It connects only once bytes arrive, which they never do with a warm cache."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._store: TCPStore | None = None

    def __call__(self, name: str, received: int) -> None:
        with suppress(DistError):  # Without a driver, Ray ends this worker soon.
            self._store = self._store or TCPStore(*self._address, timeout=_TIMEOUT)
            self._store.set(_KEY, f"{name} {received}")
