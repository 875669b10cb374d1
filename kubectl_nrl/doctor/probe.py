"""Short-lived RLRuns. They are the one way to try the operator with no right outside the namespace."""

import secrets
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object
from kubectl_nrl.doctor.cluster_view import SECONDS
from kubectl_nrl.output import terminal
from nrl_api import names

OPERATOR_SECONDS = 20
# Valid, and never trained.
SPEC: Object = {
    "model": {"name": "none"},
    "data": {"train": {"path": "builtin:counting"}},
    "rewards": [{"name": "math"}],
}
RIGHTS = ("create", "get", "delete")
_ENDINGS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def document(spec: Object, annotations: dict[str, str] | None = None) -> Object:
    """Named here and not by the server, so that it can be deleted even if the server's answer is lost."""
    metadata = {"name": f"nrl-doctor-{secrets.token_hex(4)}", "annotations": annotations or {}}
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}


@contextmanager
def created(kubectl: Kubectl, run: Object) -> Iterator[Iterator[Object]]:
    """Gives the run, again and again, and deletes it however that ends."""
    name = run["metadata"]["name"]
    with _on_signals(signal.default_int_handler):
        try:
            yield kubectl.watch(kubectl.json("create", "--filename=-", body=run, seconds=SECONDS))
        finally:
            with _on_signals(signal.SIG_IGN):  # Or a second Ctrl-C would end this kubectl too.
                try:
                    kubectl("delete", "--ignore-not-found", "--wait=false", names.RESOURCE, name, seconds=15)
                except KubectlError as error:
                    terminal.note(f"warning: {error}; remove the probe with kubectl nrl delete {name}")


@contextmanager
def _on_signals(handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> Iterator[None]:
    with ExitStack() as stack:
        for number in _ENDINGS:
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
