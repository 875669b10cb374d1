"""Reaches files in a run's storage: through its head pod while that lives, and else through a short-lived pod."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from kubectl_nrl import terminal
from kubectl_nrl.kubectl import Kubectl, KubectlError, Object
from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.status import Reader
from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Owner
from nrl_operator.manifests.pods import REPORTER
from nrl_operator.pod_state import PodState

_START_SECONDS = 180
_TRANSFER = ("python", "-m", "nrl_operator.transfer")
_READ = '[ ! -e "$1" ] || tail -c "+$2" -- "$1" | head -c "$3"'


class Storage:
    CHUNK = 32 * 2**20

    def __init__(self, kubectl: Kubectl) -> None:
        self._kubectl = kubectl
        self._pod: str | None = None
        self._own_pods: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._own_pods:
            with suppress(KubectlError):  # They also end by themselves, and go with the run.
                self._kubectl("delete", "pod", "--wait=false", "--ignore-not-found", *self._own_pods)

    def read(self, run: Object, path: str, offset: int) -> bytes:
        """Up to CHUNK bytes. A missing file is empty."""
        pod, self._pod = self._pod or self._head(run) or self._start_reader(run), None
        command = ["sh", "-c", _READ, "sh", path, str(offset + 1), str(self.CHUNK)]
        if "://" in path:
            command = [*_TRANSFER, "read", path, str(offset), str(self.CHUNK)]
        data = self._kubectl("exec", pod, f"--container={REPORTER}", "--", *command)
        self._pod = pod
        return data

    def upload(self, run: Object, file: Path, digest: str, location: str) -> None:
        """Unless the storage has that content there already."""
        there = ("exec", self._start_reader(run, writing=True), "--stdin", "--", *_TRANSFER)
        if self._kubectl(*there, "checksum", location).decode().strip() != digest:
            terminal.note(f"Uploading {file.stat().st_size / 1e6:.1f} MB of code and data")
            self._kubectl(*there, "write", location, digest, file=file)

    def _head(self, run: Object) -> str | None:
        selector = f"{names.UID_LABEL}={run['metadata']['uid']},{names.ROLE_LABEL}=head"
        heads = map(PodState.of, self._kubectl.json("get", "pods", f"--selector={selector}")["items"])
        return next((head.name for head in heads if head.ready), None)

    def _start_reader(self, run: Object, *, writing: bool = False) -> str:
        reader = Reader.model_validate(run["status"]["reader"])
        wanted = objects.reader_pod(Owner.of(run), run["spec"], reader, writing=writing)
        pod = self._kubectl.json("create", "--filename=-", body=wanted)
        name: str = pod["metadata"]["name"]
        self._own_pods.append(name)
        deadline = time.monotonic() + _START_SECONDS
        while not (state := PodState.of(self._kubectl.json("get", "pod", name))).ready:
            if time.monotonic() > deadline or "not found" in (state.problem or ""):
                raise UserError(f"cannot reach the run's storage: {state.problem or f'the pod {name} did not start'}")
            time.sleep(0.3)
        return name
