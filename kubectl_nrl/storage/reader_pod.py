"""Finds or creates the pod through which the plugin reaches a run's storage."""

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

_START_TIMEOUT_SECONDS = 180


class ReaderPod:
    """A pod that can reach a run's storage: the run's head while that lives, and else a short-lived one of ours."""

    def __init__(self, kubectl: Kubectl, run: Object, *, writing: bool, via_head: bool) -> None:
        self._kubectl = kubectl
        self._run = run
        self._writing = writing
        self._via_head = via_head
        self._ready_pod: str | None = None  # The pod in use.
        self._created_pod: str | None = None  # The pod that we have created, and so must delete.
        self._has_failed = False

    @property
    def writes_to_a_claim(self) -> bool:
        return self._writing and "claimName" in storage_of(self._run)

    def ensure_ready(self) -> str:
        """Returns the name of a ready pod, creating one if need be."""
        if not self._ready_pod:
            self._ready_pod = self._find_ready_head() or self._reuse_created_pod() or self._create_pod()
        return self._ready_pod

    def mark_failed(self) -> None:
        """Makes `ensure_ready` look again, since the pod may be gone, or only the connection."""
        self._ready_pod = None
        self._has_failed = True

    def close(self) -> None:
        """Deletes the pod that we have created, if there is one."""
        if name := self._created_pod:
            self._created_pod = None
            with suppress(KubectlError):  # It also ends by itself, and goes with the run.
                self._kubectl("delete", "pod", "--wait=false", "--ignore-not-found", name)

    def _find_ready_head(self) -> str | None:
        if not self._via_head:
            return None
        pods = self._kubectl.json("get", "pods", f"{pods_selector(self._run)},{names.ROLE_LABEL}=head")["items"]
        return next((head.name for head in map(PodState.of, pods) if head.ready), None)

    def _reuse_created_pod(self) -> str | None:
        name = self._created_pod
        if not name:
            return None
        pod = self._kubectl.json("get", "pod", name, "--ignore-not-found")
        if not pod or PodState.of(pod).gone:
            self.close()
            return None
        self._wait_until_ready(name)
        return name

    def _create_pod(self) -> str:
        owner = Owner.of(self._run)
        if self._has_failed:  # Kubernetes would remove each new pod of a deleted run.
            current = self._kubectl.json("get", "--ignore-not-found", names.RESOURCE, owner.name)
            if not current or current["metadata"]["uid"] != owner.uid:
                raise UserError(f"the run {owner.name} was deleted")
        reader = self._run.get("status", {}).get("reader")
        if not reader:
            raise UserError(f"nrl's operator has not seen {owner.name} yet; is it running?")
        spec = self._run["spec"] | {"storage": storage_of(self._run)}
        manifest = objects.reader_pod(owner, spec, Reader.model_validate(reader), writing=self._writing)
        name = str(self._kubectl.json("create", "--filename=-", body=manifest)["metadata"]["name"])
        self._created_pod = name
        self._wait_until_ready(name)
        return name

    def _wait_until_ready(self, name: str) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        announced_queue = None
        while True:
            state = PodState.of(self._kubectl.json("get", "pod", name))
            if state.ready:
                return
            if state.gated_in:
                deadline = time.monotonic() + _START_TIMEOUT_SECONDS  # Time in a queue does not count.
                if state.gated_in != announced_queue:
                    announced_queue = state.gated_in
                    terminal.note(f"Waiting in the Kueue queue {state.gated_in} for a pod that reads the storage")
            reason = state.problem or f"the pod {name} did not start"
            message = f"cannot reach the run's storage: {reason}"
            if state.gone:
                raise KubectlError(message)  # The client tries again after this kind of error.
            if time.monotonic() > deadline or "not found" in reason:
                raise UserError(message)
            time.sleep(0.3)
