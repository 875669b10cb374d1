"""Reaches the cluster through kubectl, which is always there and knows every way to log in."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.names import HAND_OVER_ANNOTATION, RESOURCE, UID_LABEL

Object = dict[str, Any]
POLL_SECONDS = 1.0
PATIENCE_SECONDS = 300


class KubectlError(UserError):
    @property
    def lacks_right(self) -> bool:
        """Quotas and policies say "forbidden" too, but not in these words."""
        return bool(re.search(r'forbidden: User ".*" cannot ', str(self)))


@dataclass(frozen=True)
class Kubectl:
    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    def command(self, *arguments: str) -> list[str]:
        return ["kubectl", *(f"--{flag}={value}" for flag, value in vars(self).items() if value), *arguments]

    def __call__(
        self, *arguments: str, body: Object | None = None, file: Path | None = None, seconds: float | None = None
    ) -> bytes:
        """`body` or `file` goes to its standard input. `seconds` also covers kubectl's retries and logging in."""
        data = json.dumps(body).encode() if body else file.read_bytes() if file else b""
        try:
            command = self.command(*arguments)
            result = subprocess.run(command, input=data, capture_output=True, check=False, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise KubectlError(f"no answer from the cluster in {seconds} s; check --context and --kubeconfig") from None
        except FileNotFoundError:
            raise UserError("kubectl is not on PATH; install it, or train on this machine with --local") from None
        if result.returncode:
            raise KubectlError(_explain(result.stderr.decode(errors="replace")))
        return result.stdout

    def json(self, *arguments: str, body: Object | None = None, seconds: float | None = None) -> Object:
        return dict(json.loads(self(arguments[0], "--output=json", *arguments[1:], body=body, seconds=seconds) or "{}"))

    def current_namespace(self, seconds: float | None = None) -> str:
        """Asks kubectl which namespace it would use: the flag's, the context's, a pod's own, or `default`."""
        sample = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "sample"}}
        create = ("create", "--dry-run=client", "--validate=false", "--filename=-")
        return str(self.json(*create, body=sample, seconds=seconds)["metadata"]["namespace"])

    def get_run(self, name: str) -> Object:
        if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", name):
            raise UserError(one_line(f"{name!r} is not the name of a run; see kubectl nrl list"))
        if found := self.json("get", "--ignore-not-found", RESOURCE, name):
            return found
        others = [run["metadata"]["name"] for run in self.json("get", RESOURCE)["items"]]
        hint = suggestion(name, others) if others else "it has none at all; choose another with -n"
        raise UserError(one_line(f"there is no run {name} in this namespace; {hint}", 300))

    def watch(self, run: Object) -> Iterator[Object]:
        """The run, again and again. Outlasts a lost connection, and ends with an error if the run is deleted."""
        name = run["metadata"]["name"]
        last_seen = time.monotonic()
        yield run
        while True:
            time.sleep(POLL_SECONDS)
            try:
                current = self.json("get", "--ignore-not-found", RESOURCE, name)
            except KubectlError as error:
                if time.monotonic() - last_seen > PATIENCE_SECONDS:
                    raise
                terminal.note(f"warning: {error}; trying again")
                time.sleep(5 * POLL_SECONDS)
                continue
            if not current or current["metadata"]["uid"] != run["metadata"]["uid"]:
                raise UserError(f"the run {name} was deleted")
            yield current
            last_seen = time.monotonic()

    def set_suspend(self, run: Object, value: bool) -> Object:
        patch = json.dumps({"metadata": {"annotations": {HAND_OVER_ANNOTATION: None}}, "spec": {"suspend": value}})
        return self.json("patch", RESOURCE, run["metadata"]["name"], "--type=merge", f"--patch={patch}")


def observed_phase(run: Object) -> str | None:
    """None until the operator has seen the run's latest spec."""
    status = run.get("status", {})
    return status.get("phase") if status.get("observedGeneration") == run["metadata"]["generation"] else None


def storage_of(run: Object) -> Object:
    """Its own, or its profile's. Empty if it has none."""
    return dict(
        run["spec"].get("storage") or run.get("status", {}).get("profile", {}).get("spec", {}).get("storage", {})
    )


def pods_selector(run: Object) -> str:
    return f"--selector={UID_LABEL}={run.get('status', {}).get('podUid') or run['metadata']['uid']}"


def _explain(stderr: str) -> str:
    # Lines such as "E1225 10:00:00.000 …" are kubectl's log of its own retries.
    text = one_line(" ".join(line for line in stderr.splitlines() if not re.match(r"[EWI]\d{4} ", line)))
    if re.search(r'resource type "rl(runs|profiles)|no matches for kind "RLRun"', text):
        return "this cluster has no RLRun resource; install nrl's Helm chart, or choose a cluster with --context"
    if re.search(r"connection to the server|Unable to connect|connection refused", text):
        return f"cannot reach the cluster; check --context and --kubeconfig ({text})"
    return text.removeprefix("error: ") or "kubectl failed without a message"
