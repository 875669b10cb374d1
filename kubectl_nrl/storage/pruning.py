"""Decides which run directories `prune` may delete."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object
from kubectl_nrl.storage.placeholder import parse_storage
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
        return next((run for run in self.runs if folder_name(run) == folder.name), None)

    def _inherits_model_in(self, run: Object, folder: RunFolder) -> bool:
        """Whether `model.fromRun` leads, through runs that still exist, to a model in the folder."""
        by_folder = {folder_name(other): other for other in self.runs}
        while True:
            from_run = run["spec"].get("model", {}).get("fromRun", {})
            source_directory = run.get("status", {}).get("sourceDirectory") or from_run.get("name", "")
            source = by_folder.pop(PurePosixPath(source_directory).name, None)
            if not source:
                return False
            model = {key: value for key, value in source["spec"].get("model", {}).items() if key != "fromRun"}
            if folder.name in json.dumps(model):
                return True
            run = source

    def reason_to_keep(self, folder: RunFolder) -> str | None:
        """Returns why the directory must stay, or None if it may be deleted."""
        owner = self.owner(folder)
        if owner and not _has_ended(owner):
            is_stopped = owner["spec"].get("suspend") or owner.get("status", {}).get("phase") == "Suspended"
            return "its run is stopped, and can resume" if is_stopped else "its run is live"
        if owner and "keptCluster" in owner["status"]:
            return "its run's pods are kept"
        for run in self.runs:
            if not _has_ended(run) and (_reads_from(run, folder) or self._inherits_model_in(run, folder)):
                return f"{qualified_name(run)} needs it"
        if owner:
            return None
        if any(folder.name in replaced_folders(run) for run in self.runs):
            return None  # `launch --replace` waited for its run to save and stop.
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


def replaced_folders(run: Object) -> list[str]:
    """Returns the directories of the runs whose place this one has taken, the oldest first."""
    listing: str = run["metadata"].get("annotations", {}).get(names.REPLACED_ANNOTATION, "")
    return listing.split(",") if listing else []


def folder_name(run: Object) -> str:
    return f"{run['metadata']['name']}-{run['metadata']['uid'][:8]}"


def select_storage(runs: list[Object], claim: str | None, uri: str | None, secret: str | None) -> recovery.Storage:
    """Returns the storage that the flags name, or else the only one that `runs` use."""
    in_use = {_as_flag(storage): storage for storage in map(parse_storage, runs) if storage}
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


def _find_cluster_id(kubectl: Kubectl, runs: list[Object]) -> str | None:
    """Goes by the newest run that has an id, since an old run may have been restored from another cluster."""
    if runs_with_id := [run for run in runs if run.get("status", {}).get("clusterId")]:
        newest = max(runs_with_id, key=lambda run: run["metadata"].get("creationTimestamp", ""))
        return str(newest["status"]["clusterId"])
    with suppress(KubectlError):  # Many users may not read it.
        if namespace := kubectl.json("get", "namespace", "kube-system"):
            return str(namespace["metadata"]["uid"])
    return None


def _has_ended(run: Object) -> bool:
    return run.get("status", {}).get("phase") in ENDED_PHASES


def _reads_from(run: Object, folder: RunFolder) -> bool:
    """Whether any field of the run names the folder. What it begins from counts until it has saved."""
    spec = dict(run["spec"])
    status = run.get("status", {})
    from_run = spec.get("model", {}).get("fromRun", {})
    if status.get("checkpoints"):
        spec.pop("resumeFrom", None)
        if from_run:
            spec.pop("model")
        return folder.name in json.dumps(spec)
    awaits_it = "sourceDirectory" not in status and from_run.get("name") == folder.name.rpartition("-")[0]
    return awaits_it or folder.name in json.dumps([spec, status.get("sourceDirectory")])


def _as_flag(storage: recovery.Storage) -> str:
    return f"--claim {storage.claim_name}" if storage.claim_name else f"--uri {storage.root}"
