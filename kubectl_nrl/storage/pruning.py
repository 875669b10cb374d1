"""Which run directories may be deleted, and how their storage is reached when no run uses it."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object, storage_of
from kubectl_nrl.output import terminal
from kubectl_nrl.storage.client import StorageClient
from nrl_api import names
from nrl_api.errors import UserError, either
from nrl_api.names import ENDED_PHASES
from nrl_api.spec import recovery
from nrl_operator.transfer.queries import RunFolder

# A deleted run's pods still save, and a run whose record names no cluster shows only by what it writes.
QUIET_SECONDS = 1800
_OPERATOR_SECONDS = 30


@dataclass(frozen=True)
class RunInventory:
    runs: list[Object]
    complete: bool  # Whether it has those of all namespaces.
    gone_cluster: str | None = None  # The id of a cluster that the user says is no more.
    cluster_id: str | None = None  # That of this cluster, if it is known.

    @classmethod
    def take(cls, kubectl: Kubectl, gone_cluster: str | None = None) -> "RunInventory":
        try:
            runs = kubectl.json("get", names.RESOURCE, "--all-namespaces")["items"]
            complete = True
        except KubectlError as error:
            if "forbidden" not in str(error).lower():
                raise
            runs = kubectl.json("get", names.RESOURCE)["items"]
            complete = False
        return cls(runs, complete, gone_cluster, _cluster_id(kubectl, runs))

    def owner(self, folder: RunFolder) -> Object | None:
        return next((run for run in self.runs if _folder_name(run) == folder.name), None)

    def reason_to_keep(self, folder: RunFolder) -> str | None:
        if owner := self.owner(folder):
            if not _ended(owner):
                return "its run is stopped, and can resume" if owner["spec"].get("suspend") else "its run is live"
            if "keptCluster" in owner["status"]:
                return "its run's pods are kept"
        for run in self.runs:
            if not _ended(run) and folder.name in json.dumps(_needs(run)):
                return f"{title(run)} needs it"
        if not owner and folder.cluster_id not in (None, self.gone_cluster, self.cluster_id):
            if not self.cluster_id:
                return "this cluster's id is unknown; ask for the right to get the namespace kube-system"
            return f"it is of another cluster; if that is gone, add --gone-cluster {folder.cluster_id}"
        if not owner and not self.complete:
            return "its run may be in a namespace that you cannot list"
        if not owner and folder.idle_seconds < QUIET_SECONDS:
            return f"written in the last {QUIET_SECONDS // 60} minutes, so it may be in use"
        return None


def _cluster_id(kubectl: Kubectl, runs: list[Object]) -> str | None:
    """Goes by the newest run that has one, since an old run may have been restored from another cluster."""
    if runs := [run for run in runs if run.get("status", {}).get("clusterId")]:
        newest = max(runs, key=lambda run: run["metadata"].get("creationTimestamp", ""))
        return str(newest["status"]["clusterId"])
    with suppress(KubectlError):  # Many users may not read it.
        if namespace := kubectl.json("get", "namespace", "kube-system"):
            return str(namespace["metadata"]["uid"])
    return None


def title(run: Object) -> str:
    return f"{run['metadata']['namespace']}/{run['metadata']['name']}"


def chosen_storage(runs: list[Object], claim: str | None, uri: str | None, secret: str | None) -> recovery.Storage:
    """What the flags name, or else the only one that `runs` use."""
    used = {_identity(each): each for each in filter(None, map(_storage_of, runs))}
    if not (claim or uri or secret):
        if len(used) == 1:
            return next(iter(used.values()))
        known = f"runs here use {either(sorted(used))}" if used else "no run here names one"
        raise UserError(f"name the storage with --claim or --uri; {known}")
    try:
        storage = recovery.Storage.model_validate({"claimName": claim, "uri": uri, "secretName": secret})
    except ValidationError:
        raise UserError(
            "give --claim NAME, or --uri s3://BUCKET/PREFIX (or gs://, az://) with --secret NAME for its keys"
        ) from None
    return storage if secret else used.get(_identity(storage), storage)


@contextmanager
def reaching(kubectl: Kubectl, runs: list[Object], wanted: recovery.Storage) -> Iterator[tuple[StorageClient, Object]]:
    """With a run to do it for: a reader pod needs an owner, and the image that only a run's status names."""
    seen = [run for run in runs if "reader" in run.get("status", {}) and _storage_of(run)]
    if same := next((run for run in seen if _storage_of(run) == wanted), None):
        with StorageClient(kubectl) as storage:
            yield storage, same
    elif seen:
        with StorageClient(kubectl, via_head=False) as storage:
            yield storage, seen[0] | {"spec": {"storage": wanted.document()}}
    else:
        with _probe(kubectl, wanted) as probe, StorageClient(kubectl) as storage:
            yield storage, probe


@contextmanager
def _probe(kubectl: Kubectl, storage: recovery.Storage) -> Iterator[Object]:
    """A run that never starts."""
    name = f"prune-{secrets.token_hex(3)}"
    deadline = time.monotonic() + _OPERATOR_SECONDS
    spec = {"entrypoint": ["true"], "storage": storage.document(), "suspend": True}
    document = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}, "spec": spec}
    created = kubectl.json("create", "--filename=-", body=document)
    try:
        for run in kubectl.watch(created):
            if "reader" in run.get("status", {}):
                break
            if time.monotonic() > deadline:
                raise UserError("cannot reach the storage, since nrl's operator does not answer; is it running?")
        yield run
    finally:
        try:
            kubectl("delete", names.RESOURCE, name, "--ignore-not-found")
        except KubectlError:
            terminal.note(f"warning: the stopped run {name} was only for this; remove it: kubectl nrl delete {name}")


def _folder_name(run: Object) -> str:
    return f"{run['metadata']['name']}-{run['metadata']['uid'][:8]}"


def _ended(run: Object) -> bool:
    return run.get("status", {}).get("phase") in ENDED_PHASES


def _needs(run: Object) -> Object:
    """Any field may name a file of another run. `resumeFrom` counts until the run has a checkpoint of its own."""
    independent = bool(run.get("status", {}).get("checkpoints"))
    return {field: value for field, value in run["spec"].items() if not (independent and field == "resumeFrom")}


def _storage_of(run: Object) -> recovery.Storage | None:
    if names.CHECK_IMAGE_ANNOTATION not in run["metadata"].get("annotations", {}):
        with suppress(ValidationError):
            return recovery.Storage.model_validate(storage_of(run))
    return None


def _identity(storage: recovery.Storage) -> str:
    return f"--claim {storage.claim_name}" if storage.claim_name else f"--uri {storage.root}"
