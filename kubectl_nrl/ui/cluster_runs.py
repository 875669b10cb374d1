"""Reads and controls the runs on the cluster."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial

from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.launch.control import checkpoint, stop
from kubectl_nrl.launch.resuming import resume
from kubectl_nrl.storage.client import StorageClient, run_directory
from kubectl_nrl.ui.run_view import RunAction, RunView
from nrl_api.names import RESOURCE
from nrl_api.status import Phase, Status
from nrl_operator.transfer.queries import Query, ResponseT

IDLE_SECONDS = 20
_LIST_SECONDS = 30


@dataclass
class _StorageSession:
    """The storage client that all queries about one run share, one query at a time.

    The client may start a reader pod, which holds the run's claim. So it is closed once it is idle, and once the run's
    phase has changed.
    """

    lock: threading.Lock = field(default_factory=threading.Lock)
    exit_stack: ExitStack = field(default_factory=ExitStack)
    client: StorageClient | None = None
    phase: Phase | None = None  # The run was in this phase when the client was opened.
    idle_timer: threading.Timer | None = None

    @contextmanager
    def use(self, kubectl: Kubectl, phase: Phase | None) -> Iterator[StorageClient]:
        with self.lock:
            if self.idle_timer:
                self.idle_timer.cancel()
            if not self.client or phase != self.phase:
                self.exit_stack.close()
                self.client = self.exit_stack.enter_context(StorageClient(kubectl))
                self.phase = phase
            try:
                yield self.client
            finally:
                self.idle_timer = threading.Timer(IDLE_SECONDS, self.release)
                self.idle_timer.daemon = True
                self.idle_timer.start()

    def release(self) -> None:
        with self.lock:
            self.exit_stack.close()
            self.client = None


class ClusterRuns:
    """The RLRuns of a namespace."""

    def __init__(self, kubectl: Kubectl) -> None:
        self._kubectl = kubectl
        self._sessions: dict[str, _StorageSession] = {}  # By the run's uid.

    def list_all(self) -> list[RunView]:
        listing = self._kubectl.json("get", RESOURCE, seconds=_LIST_SECONDS)
        return [self._to_view(run) for run in listing["items"]]

    def get(self, key: str) -> RunView:
        """Returns the run whose key is NAMESPACE/NAME, or only NAME."""
        namespace, _, name = key.rpartition("/")
        kubectl = replace(self._kubectl, namespace=namespace or self._kubectl.namespace)
        return self._to_view(kubectl.get_run(name))

    def close(self) -> None:
        """Deletes the reader pods."""
        for session in list(self._sessions.values()):
            session.exit_stack.close()  # This skips the lock, which a query that still waits for its pod would keep.

    def _to_view(self, run: Object) -> RunView:
        metadata = run["metadata"]
        return ClusterRun(
            key=f"{metadata['namespace']}/{metadata['name']}",
            metadata=metadata,
            spec=run["spec"],
            status=Status.model_validate(run.get("status", {})),
            created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
            document=run,
            kubectl=replace(self._kubectl, namespace=metadata["namespace"]),
            storage=self._sessions.setdefault(metadata["uid"], _StorageSession()),
        )


@dataclass(frozen=True)
class ClusterRun(RunView):
    """An RLRun, as the API server last returned it."""

    document: Object
    kubectl: Kubectl
    storage: _StorageSession

    @property
    def has_files(self) -> bool:
        # They are not read while the run's first head is starting, since a reader pod could take its claim.
        has_started = self.is_inactive or self.phase is Phase.RUNNING or self.status.progress
        return bool(self.status.run_directory and has_started)

    def query(self, query: Query[ResponseT]) -> ResponseT:
        with self.storage.use(self.kubectl, self.phase) as client:
            return client.query(self.document, run_directory(self.document), query)

    def actions(self) -> dict[RunAction, Callable[[], object]]:
        kubectl_flags = vars(self.kubectl)
        stop_requested = self.spec.get("suspend")
        is_running = not self.is_inactive and not stop_requested
        keeps_pods = self.status.kept_cluster and self.spec.get("keepClusterSeconds")
        actions: dict[RunAction, Callable[[], object]] = {}
        if is_running or keeps_pods:
            actions["Stop"] = partial(stop, self.name, wait=False, **kubectl_flags)
        if self.phase is Phase.SUSPENDED:
            actions["Resume"] = self._resume
        if self.can_checkpoint and not stop_requested:
            actions["Checkpoint"] = partial(checkpoint, self.name, wait=False, **kubectl_flags)
        return actions

    def _resume(self) -> None:
        self.storage.release()
        resume(self.kubectl, self.name)
