"""Runs on the cluster."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial

from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.launch.control import checkpoint, resume, stop
from kubectl_nrl.storage.client import StorageClient, run_directory
from kubectl_nrl.ui.run_view import RunAction, RunView
from nrl_api.names import RESOURCE
from nrl_api.status import Phase, Status
from nrl_operator.transfer.queries import Query, ResponseT

IDLE_SECONDS = 20
_SECONDS = 30


@dataclass
class _Reader:
    lock: threading.Lock = field(default_factory=threading.Lock)
    held: ExitStack = field(default_factory=ExitStack)
    storage: StorageClient | None = None
    purpose: Hashable = None
    timer: threading.Timer | None = None

    @contextmanager
    def use(self, kubectl: Kubectl, purpose: Hashable) -> Iterator[StorageClient]:
        """A pod that was made to read with holds the claim, so it goes once it is idle, or the run has moved on."""
        with self.lock:
            if self.timer:
                self.timer.cancel()
            if not self.storage or purpose != self.purpose:
                self.held.close()
                self.storage = self.held.enter_context(StorageClient(kubectl))
                self.purpose = purpose
            try:
                yield self.storage
            finally:
                self.timer = threading.Timer(IDLE_SECONDS, self.release)
                self.timer.daemon = True
                self.timer.start()

    def release(self) -> None:
        with self.lock:
            self.held.close()
            self.storage = None


class ClusterRuns:
    def __init__(self, kubectl: Kubectl) -> None:
        self._kubectl = kubectl
        self._readers: dict[str, _Reader] = {}

    def all(self) -> list[RunView]:
        return list(map(self._watched, self._kubectl.json("get", RESOURCE, seconds=_SECONDS)["items"]))

    def one(self, key: str) -> RunView:
        namespace, _, name = key.rpartition("/")
        return self._watched(replace(self._kubectl, namespace=namespace or self._kubectl.namespace).get_run(name))

    def close(self) -> None:
        for reader in list(self._readers.values()):
            reader.held.close()  # Without its lock, which one that still waits for its pod would keep.

    def _watched(self, run: Object) -> RunView:
        metadata = run["metadata"]
        return ClusterRun(
            key=f"{metadata['namespace']}/{metadata['name']}",
            metadata=metadata,
            spec=run["spec"],
            status=Status.model_validate(run.get("status", {})),
            created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
            whole=run,
            kubectl=replace(self._kubectl, namespace=metadata["namespace"]),
            reader=self._readers.setdefault(metadata["uid"], _Reader()),
        )


@dataclass(frozen=True)
class ClusterRun(RunView):
    whole: Object
    kubectl: Kubectl
    reader: _Reader

    @property
    def has_files(self) -> bool:
        """Not while its first head is on the way, for which a pod of ours could take the claim."""
        return bool(self.status.run_directory and (self.at_rest or self.phase is Phase.RUNNING or self.status.progress))

    def ask(self, question: Query[ResponseT]) -> ResponseT:
        with self.reader.use(self.kubectl, self.phase) as storage:
            return storage.query(self.whole, run_directory(self.whole), question)

    def actions(self) -> dict[RunAction, Callable[[], object]]:
        flags = vars(self.kubectl)
        asked_to_stop = self.spec.get("suspend")
        found: dict[RunAction, Callable[[], object]] = {}
        if not (self.at_rest or asked_to_stop) or (self.status.kept_cluster and self.spec.get("keepClusterSeconds")):
            found["Stop"] = partial(stop, self.name, wait=False, **flags)
        if self.phase is Phase.SUSPENDED:
            found["Resume"] = self._resume
        if self.saves_on_request and not asked_to_stop:
            found["Checkpoint"] = partial(checkpoint, self.name, wait=False, **flags)
        return found

    def _resume(self) -> None:
        self.reader.release()
        resume(self.name, **vars(self.kubectl))
