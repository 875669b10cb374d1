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

Object = dict[str, Any]  # A Kubernetes object, as JSON.
POLL_SECONDS = 1.0
RECONNECT_SECONDS = 300  # How long a command that follows or downloads tries again after a lost connection.
_OWN_POLICY_DENIED = f": ValidatingAdmissionPolicy '{RESOURCE}' with binding '{RESOURCE}' denied request: "


class KubectlError(UserError):
    """kubectl failed, or did not answer in time."""

    @property
    def lacks_right(self) -> bool:
        """Whether RBAC refused the request. Quotas and policies say "forbidden" too, but not in these words."""
        return bool(re.search(r'forbidden: User ".*" cannot ', str(self)))


@dataclass(frozen=True)
class Kubectl:
    """Runs kubectl with the user's `--namespace`, `--context` and `--kubeconfig`."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    def command(self, *arguments: str) -> list[str]:
        """Returns the whole command line, for callers that start the process themselves."""
        flags = [f"--{flag}={value}" for flag, value in vars(self).items() if value]
        return ["kubectl", *flags, *arguments]

    def __call__(
        self, *arguments: str, body: Object | None = None, file: Path | None = None, seconds: float | None = None
    ) -> bytes:
        """Runs kubectl and returns its output. `body` or `file` goes to its standard input.

        `seconds` is a timeout, which also covers kubectl's retries and logging in.
        """
        stdin = b""
        if body:
            stdin = json.dumps(body).encode()
        elif file:
            stdin = file.read_bytes()
        command = self.command(*arguments)
        try:
            result = subprocess.run(command, input=stdin, capture_output=True, check=False, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise KubectlError(f"no answer from the cluster in {seconds} s; check --context and --kubeconfig") from None
        except FileNotFoundError:
            raise UserError("kubectl is not on PATH; install it, or train on this machine with --local") from None
        if result.returncode:
            raise KubectlError(_explain_failure(result.stderr.decode(errors="replace")))
        return result.stdout

    def json(self, verb: str, *arguments: str, body: Object | None = None, seconds: float | None = None) -> Object:
        """Runs kubectl and parses its output. No output, as from `--ignore-not-found`, gives an empty dict."""
        output = self(verb, "--output=json", *arguments, body=body, seconds=seconds)
        return dict(json.loads(output or "{}"))

    def current_namespace(self, seconds: float | None = None) -> str:
        """Asks kubectl which namespace it would use: the flag's, the context's, a pod's own, or `default`."""
        sample = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "sample"}}
        filled = self.json(
            "create", "--dry-run=client", "--validate=false", "--filename=-", body=sample, seconds=seconds
        )
        return str(filled["metadata"]["namespace"])

    def list_names(self, resource: str) -> list[str]:
        return [item["metadata"]["name"] for item in self.json("get", resource)["items"]]

    def get_run(self, name: str) -> Object:
        """Returns the RLRun. If there is none of that name, the error suggests another."""
        if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", name):
            raise UserError(one_line(f"{name!r} is not the name of a run; see kubectl nrl list"))
        if run := self.json("get", "--ignore-not-found", RESOURCE, name):
            return run
        existing = self.list_names(RESOURCE)
        hint = suggestion(name, existing) if existing else "it has none at all; choose another with -n"
        raise UserError(one_line(f"there is no run {name} in this namespace; {hint}", 300))

    def watch(self, run: Object) -> Iterator[Object]:
        """Yields the run, and then its latest state at each poll, whether or not that has changed.

        It outlasts a lost connection, and ends with an error if the run is deleted.
        """
        name = run["metadata"]["name"]
        last_seen = time.monotonic()
        yield run
        while True:
            time.sleep(POLL_SECONDS)
            try:
                current = self.json("get", "--ignore-not-found", RESOURCE, name)
            except KubectlError as error:
                if time.monotonic() - last_seen > RECONNECT_SECONDS:
                    raise
                terminal.note(f"warning: {error}; trying again")
                time.sleep(5 * POLL_SECONDS)
                continue
            if not current or current["metadata"]["uid"] != run["metadata"]["uid"]:
                raise UserError(f"the run {name} was deleted")
            yield current
            last_seen = time.monotonic()

    def set_suspend(self, run: Object, value: bool, *, hand_over: bool = False) -> Object:
        """Sets `spec.suspend`, and returns the run. With `hand_over`, its pods go to the next run of its name."""
        annotations = {HAND_OVER_ANNOTATION: "true" if hand_over else None}
        patch = json.dumps({"metadata": {"annotations": annotations}, "spec": {"suspend": value}})
        return self.json("patch", RESOURCE, run["metadata"]["name"], "--type=merge", f"--patch={patch}")


def observed_phase(run: Object) -> str | None:
    """Returns the run's phase, or None until the operator has seen its latest spec."""
    status = run.get("status", {})
    return status.get("phase") if status.get("observedGeneration") == run["metadata"]["generation"] else None


def storage_of(run: Object) -> Object:
    """Returns the run's `spec.storage`, or else its profile's. It is empty if neither has one."""
    profile_spec = run.get("status", {}).get("profile", {}).get("spec", {})
    return dict(run["spec"].get("storage") or profile_spec.get("storage", {}))


def pods_selector(run: Object) -> str:
    """Returns kubectl's flag that selects the run's pods. Pods that it took over carry an earlier run's UID."""
    uid = run.get("status", {}).get("podUid") or run["metadata"]["uid"]
    return f"--selector={UID_LABEL}={uid}"


def _explain_failure(stderr: str) -> str:
    # Lines such as "E1225 10:00:00.000 …" are kubectl's log of its own retries.
    lines = [line for line in stderr.splitlines() if not re.match(r"[EWI]\d{4} ", line)]
    text = one_line(" ".join(lines).replace(_OWN_POLICY_DENIED, ""))
    if re.search(r'resource type "rl(runs|profiles)|no matches for kind "RLRun"', text):
        return "this cluster has no RLRun resource; install nrl's Helm chart, or choose a cluster with --context"
    if re.search(r"connection to the server|Unable to connect|connection refused", text):
        return f"cannot reach the cluster; check --context and --kubeconfig ({text})"
    return text.removeprefix("error: ") or "kubectl failed without a message"
