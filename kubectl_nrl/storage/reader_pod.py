"""The pod through which a run's storage is reached: its head while that lives, and else a short-lived one of ours."""

import time
from contextlib import suppress

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object, pods_selector, storage_of
from kubectl_nrl.output import terminal
from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.status import Reader
from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Owner
from nrl_operator.policy.pod_state import PodState

_START_SECONDS = 180


class ReaderPod:
    def __init__(self, kubectl: Kubectl, run: Object, *, writing: bool, via_head: bool) -> None:
        self._kubectl = kubectl
        self._run = run
        self._writing = writing
        self._via_head = via_head
        self._pod: str | None = None
        self._own: str | None = None
        self._has_failed = False

    @property
    def writes_to_a_claim(self) -> bool:
        return self._writing and "claimName" in storage_of(self._run)

    def pod(self) -> str:
        self._pod = self._pod or self._head() or self._reader()
        return self._pod

    def failed(self) -> None:
        """The pod may be gone, or only the connection."""
        self._pod = None
        self._has_failed = True

    def close(self) -> None:
        if own := self._own:
            self._own = None
            with suppress(KubectlError):  # It also ends by itself, and goes with the run.
                self._kubectl("delete", "pod", "--wait=false", "--ignore-not-found", own)

    def _head(self) -> str | None:
        if not self._via_head:
            return None
        pods = self._kubectl.json("get", "pods", f"{pods_selector(self._run)},{names.ROLE_LABEL}=head")["items"]
        return next((head.name for head in map(PodState.of, pods) if head.ready), None)

    def _reader(self) -> str:
        if self._own:
            pod = self._kubectl.json("get", "pod", self._own, "--ignore-not-found")
            if pod and not PodState.of(pod).gone:
                return self._once_ready(self._own)
            self.close()
        owner = Owner.of(self._run)
        if self._has_failed:  # Kubernetes would remove each new pod of a deleted run.
            current = self._kubectl.json("get", "--ignore-not-found", names.RESOURCE, owner.name)
            if not current or current["metadata"]["uid"] != owner.uid:
                raise UserError(f"the run {owner.name} was deleted")
        if not (reader := self._run.get("status", {}).get("reader")):
            raise UserError(f"nrl's operator has not seen {owner.name} yet; is it running?")
        spec = self._run["spec"] | {"storage": storage_of(self._run)}
        wanted = objects.reader_pod(owner, spec, Reader.model_validate(reader), writing=self._writing)
        self._own = str(self._kubectl.json("create", "--filename=-", body=wanted)["metadata"]["name"])
        return self._once_ready(self._own)

    def _once_ready(self, name: str) -> str:
        deadline = time.monotonic() + _START_SECONDS
        announced_queue = None
        while not (state := PodState.of(self._kubectl.json("get", "pod", name))).ready:
            if state.gated_in:
                deadline = time.monotonic() + _START_SECONDS  # Time in a queue does not count.
                if state.gated_in != announced_queue:
                    announced_queue = state.gated_in
                    terminal.note(f"Waiting in the Kueue queue {state.gated_in} for a pod that reads the storage")
            problem = f"cannot reach the run's storage: {state.problem or f'the pod {name} did not start'}"
            if state.gone:
                raise KubectlError(problem)
            if time.monotonic() > deadline or "not found" in (state.problem or ""):
                raise UserError(problem)
            time.sleep(0.3)
        return name
