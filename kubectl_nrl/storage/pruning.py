"""Decides which run directories `prune` may delete, and reaches their storage even when no run uses it."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object, storage_of
from kubectl_nrl.cluster.operator_wait import wait_for_reader
from kubectl_nrl.output import terminal
from kubectl_nrl.storage.client import StorageClient
from nrl_api import names
from nrl_api.errors import UserError, either
from nrl_api.names import ENDED_PHASES
from nrl_api.spec import recovery
from nrl_operator.transfer.queries import RunFolder

# A deleted run's pods still save, and a run whose record names no cluster shows only by what it writes.
MIN_IDLE_SECONDS = 1800


@dataclass(frozen=True)
class RunInventory:
    """The runs on the cluster at one moment, which decide whether a run directory is still needed."""

    runs: list[Object]
    has_all_namespaces: bool
    gone_cluster: str | None = None  # The id of a cluster that the user says is no more.
    cluster_id: str | None = None  # The id of this cluster, if it is known.

    @classmethod
    def fetch(cls, kubectl: Kubectl, gone_cluster: str | None = None) -> "RunInventory":
        """Lists the runs of all namespaces, or those of this one if the user may see no others."""
        try:
            runs = kubectl.json("get", names.RESOURCE, "--all-namespaces")["items"]
            has_all_namespaces = True
        except KubectlError as error:
            if "forbidden" not in str(error).lower():
                raise
            runs = kubectl.json("get", names.RESOURCE)["items"]
            has_all_namespaces = False
        return cls(runs, has_all_namespaces, gone_cluster, _find_cluster_id(kubectl, runs))

    def owner(self, folder: RunFolder) -> Object | None:
        """Returns the run whose directory this is, if that still exists."""
        return next((run for run in self.runs if _folder_name(run) == folder.name), None)

    def reason_to_keep(self, folder: RunFolder) -> str | None:
        """Returns why the directory must stay, or None if it may be deleted."""
        owner = self.owner(folder)
        if owner and not _has_ended(owner):
            return "its run is stopped, and can resume" if owner["spec"].get("suspend") else "its run is live"
        if owner and "keptCluster" in owner["status"]:
            return "its run's pods are kept"
        for run in self.runs:
            if not _has_ended(run) and _reads_from(run, folder):
                return f"{qualified_name(run)} needs it"
        if owner:
            return None
        if folder.cluster_id not in (None, self.gone_cluster, self.cluster_id):
            if not self.cluster_id:
                return "this cluster's id is unknown; ask for the right to get the namespace kube-system"
            return f"it is of another cluster; if that is gone, add --gone-cluster {folder.cluster_id}"
        if not self.has_all_namespaces:
            return "its run may be in a namespace that you cannot list"
        if folder.idle_seconds < MIN_IDLE_SECONDS:
            return f"written in the last {MIN_IDLE_SECONDS // 60} minutes, so it may be in use"
        return None


def qualified_name(run: Object) -> str:
    return f"{run['metadata']['namespace']}/{run['metadata']['name']}"


def select_storage(runs: list[Object], claim: str | None, uri: str | None, secret: str | None) -> recovery.Storage:
    """Returns the storage that the flags name, or else the only one that `runs` use."""
    in_use = {_as_flag(storage): storage for storage in map(_parse_storage, runs) if storage}
    if not (claim or uri or secret):
        if len(in_use) == 1:
            return next(iter(in_use.values()))
        hint = f"runs here use {either(sorted(in_use))}" if in_use else "no run here names one"
        raise UserError(f"name the storage with --claim or --uri; {hint}")
    try:
        named = recovery.Storage.model_validate({"claimName": claim, "uri": uri, "secretName": secret})
    except ValidationError:
        raise UserError(
            "give --claim NAME, or --uri s3://BUCKET/PREFIX (or gs://, az://) with --secret NAME for its keys"
        ) from None
    if secret:
        return named
    return in_use.get(_as_flag(named), named)  # A run that uses it may name its Secret.


@contextmanager
def connect(kubectl: Kubectl, runs: list[Object], storage: recovery.Storage) -> Iterator[tuple[StorageClient, Object]]:
    """Yields a client for the storage, and a run in whose name to use it.

    It takes a run since a reader pod needs an owner, and the image that only a run's status names.
    """
    usable_runs = [run for run in runs if "reader" in run.get("status", {}) and _parse_storage(run)]
    run_on_storage = next((run for run in usable_runs if _parse_storage(run) == storage), None)
    if run_on_storage:
        with StorageClient(kubectl) as client:
            yield client, run_on_storage
    elif usable_runs:
        with StorageClient(kubectl, via_head=False) as client:  # That run's head has another storage.
            yield client, usable_runs[0] | {"spec": {"storage": storage.document()}}
    else:
        with _placeholder_run(kubectl, storage) as run, StorageClient(kubectl) as client:
            yield client, run


@contextmanager
def _placeholder_run(kubectl: Kubectl, storage: recovery.Storage) -> Iterator[Object]:
    """Creates a suspended run on the storage, which never starts, and deletes it at the end."""
    name = f"prune-{secrets.token_hex(3)}"
    spec = {"entrypoint": ["true"], "storage": storage.document(), "suspend": True}
    document = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}, "spec": spec}
    run = kubectl.json("create", "--filename=-", body=document)
    try:
        yield wait_for_reader(kubectl, run, "reach the storage")
    finally:
        try:
            kubectl("delete", names.RESOURCE, name, "--ignore-not-found")
        except KubectlError:
            terminal.note(f"warning: the stopped run {name} was only for this; remove it: kubectl nrl delete {name}")


def _find_cluster_id(kubectl: Kubectl, runs: list[Object]) -> str | None:
    """Goes by the newest run that has an id, since an old run may have been restored from another cluster."""
    if runs_with_id := [run for run in runs if run.get("status", {}).get("clusterId")]:
        newest = max(runs_with_id, key=lambda run: run["metadata"].get("creationTimestamp", ""))
        return str(newest["status"]["clusterId"])
    with suppress(KubectlError):  # Many users may not read it.
        if namespace := kubectl.json("get", "namespace", "kube-system"):
            return str(namespace["metadata"]["uid"])
    return None


def _folder_name(run: Object) -> str:
    return f"{run['metadata']['name']}-{run['metadata']['uid'][:8]}"


def _has_ended(run: Object) -> bool:
    return run.get("status", {}).get("phase") in ENDED_PHASES


def _reads_from(run: Object, folder: RunFolder) -> bool:
    """Whether any field of the run names the folder. `resumeFrom` counts until the run has a checkpoint of its own."""
    spec = dict(run["spec"])
    if run.get("status", {}).get("checkpoints"):
        spec.pop("resumeFrom", None)
    return folder.name in json.dumps(spec)


def _parse_storage(run: Object) -> recovery.Storage | None:
    """Returns the run's storage, or None if it has no valid one or is only `doctor`'s check of an image."""
    if names.CHECK_IMAGE_ANNOTATION not in run["metadata"].get("annotations", {}):
        with suppress(ValidationError):
            return recovery.Storage.model_validate(storage_of(run))
    return None


def _as_flag(storage: recovery.Storage) -> str:
    return f"--claim {storage.claim_name}" if storage.claim_name else f"--uri {storage.root}"
