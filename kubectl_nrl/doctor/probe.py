"""Creates short-lived RLRuns. They are the one way to try the operator with no right outside the namespace."""

import secrets
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object
from kubectl_nrl.doctor.cluster_view import REQUEST_SECONDS, ClusterView
from kubectl_nrl.output import terminal
from nrl_api import names

OPERATOR_SECONDS = 20  # The operator gets this long to give a probe its first status.
# This spec is valid, and is never trained.
MINIMAL_SPEC: Object = {
    "model": {"name": "none"},
    "data": {"train": {"path": "builtin:counting"}},
    "rewards": [{"name": "math"}],
}
VERBS = ("create", "get", "delete")  # A probe needs these RBAC verbs on RLRuns.
_EXIT_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def is_allowed(cluster: ClusterView) -> bool:
    """Whether the user may create a probe, watch it and delete it."""
    return all(cluster.can_i(verb, names.RESOURCE) for verb in VERBS)


def run_document(spec: Object, annotations: dict[str, str] | None = None) -> Object:
    """Returns a probe's RLRun. It is named here, so that it can be deleted even if the server's response is lost."""
    metadata = {"name": f"nrl-doctor-{secrets.token_hex(4)}", "annotations": annotations or {}}
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}


def suspended_run_document() -> Object:
    """Returns an RLRun for which the operator writes a status and starts nothing."""
    return run_document(MINIMAL_SPEC | {"suspend": True})


@contextmanager
def temporary_run(kubectl: Kubectl, document: Object) -> Iterator[Iterator[Object]]:
    """Creates the run, gives an endless iterator that polls it, and deletes it however the block ends."""
    with _handle_exit_signals(signal.default_int_handler):
        try:
            run = kubectl.json("create", "--filename=-", body=document, seconds=REQUEST_SECONDS)
            yield kubectl.watch(run)
        finally:
            with _handle_exit_signals(signal.SIG_IGN):  # Or a second Ctrl-C would end this kubectl too.
                _delete(kubectl, document["metadata"]["name"])


def _delete(kubectl: Kubectl, name: str) -> None:
    try:
        kubectl("delete", "--ignore-not-found", "--wait=false", names.RESOURCE, name, seconds=15)
    except KubectlError as error:
        terminal.note(f"warning: {error}; remove the probe with kubectl nrl delete {name}")


@contextmanager
def _handle_exit_signals(handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> Iterator[None]:
    with ExitStack() as stack:
        for number in _EXIT_SIGNALS:
            previous_handler = signal.signal(number, handler)
            stack.callback(signal.signal, number, previous_handler)
        yield
