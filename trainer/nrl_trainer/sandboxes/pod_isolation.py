"""Tests from inside each new sandbox pod that the cluster enforces its NetworkPolicies. Kubernetes cannot tell."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from nrl_api.protocol.sandbox_pods import PROBE_PORT, ReadySandbox
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.sandboxes.broker import CheckResult, listen
from nrl_trainer.sandboxes.client import AgentSandbox

SETTLE_SECONDS = 20  # A network plugin may apply a policy to a new pod some time after it has started.
_RETRY_SECONDS = 0.5
_CONNECT_SECONDS = 1.5  # Long enough for a first packet that was lost to be sent again.
_FINDING = "a sandbox could connect to the head pod, so code that the model writes can reach the cluster's network"
_REMEDY = (
    "Use a network plugin that enforces NetworkPolicies, set the chart's networkPolicy.enabled, and remove any policy "
    "that lets all pods connect; or else set spec.sandbox.acceptUnenforcedIsolation"
)


class IsolationCheck:
    """Listens in the head pod, and has each new sandbox try to connect there.

    A sandbox without egress tries the port that the head's policy opens to it, so only its own policy can stop it. One
    with `allowEgress` tries another port, from which the head's policy must keep it.
    """

    def __init__(
        self,
        settings: SandboxPoolSpec,
        address: str,
        connect: Callable[[ReadySandbox], AgentSandbox],
        warn: Callable[[str], None],
    ) -> None:
        self._is_accepted = bool(settings.accept_unenforced_isolation)
        self._address = address
        self._connect = connect
        self._warn = warn
        self._listener = listen(address, 0 if settings.allow_egress else PROBE_PORT)
        self._port: int = self._listener.getsockname()[1]
        self._warning_lock = threading.Lock()
        self._is_unenforced = False
        threading.Thread(target=self._accept_all, name="sandbox probe", daemon=True).start()

    def __call__(self, pod: ReadySandbox) -> CheckResult:
        try:
            with self._connect(pod) as sandbox:
                is_known = self._is_accepted and self._is_unenforced
                if is_known or self._is_isolated(sandbox):
                    return CheckResult()
        except (InfrastructureFault, OSError) as fault:
            return CheckResult(f"{fault}; does a NetworkPolicy keep the run's pods from their sandboxes?")
        if self._is_accepted:
            self._warn_once(f"Isolation is not enforced: {_FINDING}. The manifest accepts that")
            return CheckResult()
        self._warn_once(f"Isolation is not enforced: {_FINDING}. No such sandbox is used")
        return CheckResult(f"spec.sandbox: isolation is not enforced: {_FINDING}. {_REMEDY}", is_fatal=True)

    def _is_isolated(self, sandbox: AgentSandbox) -> bool:
        deadline = time.monotonic() + SETTLE_SECONDS
        while sandbox.can_reach(self._address, self._port, _CONNECT_SECONDS):
            if time.monotonic() > deadline:
                return False
            time.sleep(_RETRY_SECONDS)
        return True

    def _warn_once(self, message: str) -> None:
        with self._warning_lock:
            if not self._is_unenforced:
                self._is_unenforced = True
                self._warn(message)

    def _accept_all(self) -> None:
        """Empties the backlog, since a full one would make a connection seem blocked."""
        while True:
            with suppress(OSError):
                self._listener.accept()[0].close()
