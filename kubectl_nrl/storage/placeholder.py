"""Reaches a storage that no RLRun need be using."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object, storage_of
from kubectl_nrl.cluster.operator_wait import wait_for_reader
from kubectl_nrl.output import terminal
from kubectl_nrl.storage.client import RETRY_SECONDS, StorageClient
from nrl_api import names
from nrl_api.spec.recovery import Storage


@contextmanager
def connect(
    kubectl: Kubectl, runs: list[Object], storage: Storage, purpose: str, retry_seconds: float = RETRY_SECONDS
) -> Iterator[tuple[StorageClient, Object]]:
    """Yields a client for the storage, and a run in whose name to use it.

    It takes a run since a reader pod needs an owner, and the image that only a run's status names.
    """
    usable_runs = [run for run in runs if "reader" in run.get("status", {}) and parse_storage(run)]
    run_on_storage = next((run for run in usable_runs if parse_storage(run) == storage), None)
    if run_on_storage:
        with StorageClient(kubectl, retry_seconds=retry_seconds) as client:
            yield client, run_on_storage
    elif usable_runs:
        # That run's head has another storage.
        with StorageClient(kubectl, retry_seconds=retry_seconds, via_head=False) as client:
            yield client, usable_runs[0] | {"spec": {"storage": storage.document()}}
    else:
        with (
            _placeholder_run(kubectl, storage, purpose) as run,
            StorageClient(kubectl, retry_seconds=retry_seconds) as client,
        ):
            yield client, run


def parse_storage(run: Object) -> Storage | None:
    """Returns the run's storage, or None if it has no valid one or is only `doctor`'s check of an image."""
    if names.CHECK_IMAGE_ANNOTATION not in run["metadata"].get("annotations", {}):
        with suppress(ValidationError):
            return Storage.model_validate(storage_of(run))
    return None


@contextmanager
def _placeholder_run(kubectl: Kubectl, storage: Storage, purpose: str) -> Iterator[Object]:
    """Creates a suspended run on the storage, which never starts, and deletes it at the end."""
    name = f"{purpose}-{secrets.token_hex(3)}"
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
