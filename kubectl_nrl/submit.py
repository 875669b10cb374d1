"""Creates a run on the cluster, with the code and the data that it needs from this machine."""

import os
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kubectl_nrl.kubectl import Kubectl, KubectlError, Object
from kubectl_nrl.manifest import Manifest
from kubectl_nrl.snapshot import Snapshot, freeze
from kubectl_nrl.storage import Storage
from nrl_api.code import Code, archive_path
from nrl_api.errors import UserError
from nrl_api.names import RESOURCE

_OPERATOR_SECONDS = 30


def submit(kubectl: Kubectl, manifest: Manifest) -> Object:
    """A manifest that names a snapshot already, as one from `kubectl get` does, runs that one."""
    spec = manifest.run.spec
    if obstacles := spec.cluster_obstacles() + _too_large_to_upload(manifest):
        raise UserError(*obstacles)
    with tempfile.TemporaryDirectory(prefix="nrl-") as scratch:
        if spec.code or not (snapshot := freeze(manifest, Path(scratch, "code.tar.gz"))):
            return _create(kubectl, manifest.run.as_written())
        return _with_snapshot(kubectl, manifest, snapshot)


def _with_snapshot(kubectl: Kubectl, manifest: Manifest, snapshot: Snapshot) -> Object:
    """The run comes first, stopped: the API server checks it, and the operator says which image to upload through."""
    spec, document, code = manifest.run.spec, manifest.run.as_written(), Code(snapshot=snapshot.digest)
    assert spec.storage
    document["spec"] |= {"code": code.document(), "suspend": True}
    run = _create(kubectl, document)
    kubectl = replace(kubectl, namespace=run["metadata"]["namespace"])
    try:
        with Storage(kubectl) as storage:
            storage.upload(
                _answered(kubectl, run),
                snapshot.file,
                snapshot.digest,
                archive_path(spec.storage.root, snapshot.digest),
            )
        return kubectl.set_suspend(run, spec.suspend)
    except BaseException:
        with suppress(KubectlError):  # Without its code it could never start, and would only block its name.
            kubectl("delete", RESOURCE, run["metadata"]["name"])
        raise


def _create(kubectl: Kubectl, document: Object) -> Object:
    try:
        return kubectl.json("create", "--filename=-", body=document)
    except KubectlError as error:
        if "AlreadyExists" not in str(error):
            raise
        name = document["metadata"]["name"]
        raise UserError(f"a run named {name} exists; choose another --name, or kubectl nrl delete {name}") from None


def _answered(kubectl: Kubectl, run: Object) -> Object:
    deadline = time.monotonic() + _OPERATOR_SECONDS
    for current in kubectl.watch(run):
        if "reader" in current.get("status", {}):
            return current
        if time.monotonic() > deadline:
            break
    raise UserError("cannot upload the code, since nrl's operator does not answer; is it running?")


def _too_large_to_upload(manifest: Manifest) -> list[str]:
    """Weights beside the manifest, which the pods would look for in vain."""
    spec = manifest.run.spec
    paths = {"spec.model.name": spec.model.name, "spec.resumeFrom.path": spec.resume_from and spec.resume_from.path}
    return [
        f"{field}: {path} is on this machine, and launch uploads no weights; use --local, "
        "or copy it to the storage and name it by its path under /workspace"
        for field, path in paths.items()
        if isinstance(path, str) and not os.path.isabs(path) and os.path.exists(manifest.folder / path)  # noqa: PTH110, PTH117 - these never raise
    ]
