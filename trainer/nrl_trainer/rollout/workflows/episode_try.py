"""One try at an episode: its requests, its sandbox, and the failure that the workflow's code cannot hide."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NoReturn

from nrl_api.errors import one_line
from nrl_api.spec.services import Service
from nrl_trainer import infrastructure
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rollout.workflows.request_queue import RequestQueue
from nrl_trainer.sandboxes.protocol import Sandbox


class ServiceTimeout(InfrastructureFault):
    """A service did not answer in time. If that happens in the replay too, it is the model's program that hangs."""


class EpisodeTry:
    """What the workflow's threads and the scheduling thread share of one try."""

    def __init__(
        self,
        wakeup: threading.Event,
        acquire_sandbox: Callable[[str | None], Sandbox],
        sandbox_image: str | None,
        services: Sequence[Service] | None,
        *,
        timeouts_are_results: bool,
    ) -> None:
        self.queue = RequestQueue(wakeup)
        self.failure: BaseException | None = None  # It ends the try, even if the workflow catches it.
        self.sandbox_image = sandbox_image  # None is `sandbox.image`.
        self._wakeup = wakeup
        self._acquire_sandbox = acquire_sandbox
        self._services = services
        self._timeouts_are_results = timeouts_are_results
        self._lock = threading.Lock()
        self._lease: Future[Sandbox] | None = None
        self._num_waits = 0

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for a free sandbox or for room in a server, which does not count towards its time-out."""
        return self._num_waits > 0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with self._lock:
            self._num_waits += 1
        try:
            yield
        finally:
            with self._lock:
                self._num_waits -= 1

    def fail(self, error: BaseException) -> NoReturn:
        """Ends the try with an error that must not reach the model or a reward."""
        self.failure = self.failure or error
        self._wakeup.set()
        raise error

    def fault_in(self, error: BaseException) -> InfrastructureFault | None:
        """Returns the fault of the infrastructure that an error of the user's code shows, if it shows one."""
        if isinstance(error, InfrastructureFault):
            return error
        summary = one_line(f"{type(error).__name__}: {error}", 300)
        if infrastructure.is_lost_service(error, self._services):
            return InfrastructureFault(f"a service was lost ({summary})")
        if not self._timeouts_are_results and infrastructure.is_service_timeout(error, self._services):
            return ServiceTimeout(f"a service did not answer ({summary})")
        return None

    @contextmanager
    def using_sandbox(self) -> Iterator[Sandbox]:
        """Gives the try's sandbox, for which the first use waits. Its loss ends the try."""
        with self._lock:
            self.queue.require_open()
            if not self._lease:
                self._lease = Future()
                # In a thread of its own, since the workflow's may be interrupted at any line, and would lose the lease.
                threading.Thread(target=self._acquire, args=(self._lease,), name="sandbox", daemon=True).start()
        with self.waiting():
            error = self._lease.exception()
        if error:
            self.fail(error)
        try:
            yield self._lease.result()
        except InfrastructureFault as fault:
            self.fail(fault)

    def release_sandbox(self) -> None:
        """Gives the sandbox back, now or as soon as it comes. The queue must have been closed."""
        with self._lock:
            if self._lease:
                self._lease.add_done_callback(_close_sandbox)

    def _acquire(self, lease: Future[Sandbox]) -> None:
        try:
            lease.set_result(self._acquire_sandbox(self.sandbox_image))
        except BaseException as error:  # noqa: BLE001 - whoever waits for the sandbox gets it
            lease.set_exception(error)


def _close_sandbox(lease: Future[Sandbox]) -> None:
    if not lease.exception():
        lease.result().close()
