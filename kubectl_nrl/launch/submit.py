"""Creates runs on the cluster, with the code and the data that they need from this machine.

    snapshot every run -> dry-run every run -> for each: [end the run that it replaces] -> create -> upload -> resume

A run with a snapshot to upload is created suspended, since only its status names the image to upload through.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object, storage_of
from kubectl_nrl.cluster.operator_wait import wait_for_reader
from kubectl_nrl.launch import replace
from kubectl_nrl.launch.local_paths import LocalPaths, cluster_errors
from kubectl_nrl.launch.snapshot import SnapshotArchive, create_archive
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.storage import pruning
from kubectl_nrl.storage.client import StorageClient
from nrl_api.errors import UserError
from nrl_api.names import REPLACED_ANNOTATION, RESOURCE
from nrl_api.spec.code import archive_path

_MAX_REPLACED = 50


class _RunExistsError(UserError):
    """The API server has a run of that name already."""


def submit(kubectl: Kubectl, manifests: Sequence[Manifest], *, replacing: bool = False) -> Iterator[Object]:
    """Yields each run as it is created. All are packed and checked before the first is created, or any is replaced."""
    if errors := [error for manifest in manifests for error in cluster_errors(manifest)]:
        raise UserError(*dict.fromkeys(errors))
    with tempfile.TemporaryDirectory(prefix="nrl-") as scratch:
        submitter = _Submitter(kubectl, Path(scratch))
        snapshots = [submitter.snapshot(manifest) for manifest in manifests]
        if replacing or len(manifests) > 1:
            for manifest in manifests:
                submitter.dry_run(manifest, replacing)
        for manifest, snapshot in zip(manifests, snapshots, strict=True):
            document = manifest.run.as_written()
            if snapshot:
                code = document["spec"].get("code") or {}
                document["spec"]["code"] = code | {"snapshot": snapshot.digest}
            if replacing:
                submitter.end_predecessor(manifest, document, snapshot)
            yield submitter.create(manifest, document, snapshot)


@dataclass
class _Submitter:
    """The steps of one launch. The runs of a sweep share their archives and uploads."""

    kubectl: Kubectl
    scratch: Path
    _archives: dict[str, SnapshotArchive | None] = field(default_factory=dict)  # By the local paths that they hold.
    _uploaded: set[tuple[object, str]] = field(default_factory=set)  # Pairs of a storage and a digest.

    def snapshot(self, manifest: Manifest) -> SnapshotArchive | None:
        """Returns the archive that the run needs, or None if there is nothing to upload."""
        code = manifest.run.spec.code
        if code and code.snapshot:  # A manifest from `kubectl get` names a snapshot already, and runs that one.
            return None
        key = repr(LocalPaths.of(manifest))
        if key not in self._archives:
            self._archives[key] = create_archive(manifest, self.scratch / f"{len(self._archives)}.tar.gz")
        return self._archives[key]

    def dry_run(self, manifest: Manifest, replacing: bool) -> None:
        try:
            self._create(manifest.run.as_written(), "--dry-run=server")
        except _RunExistsError:
            # The API server validates before it looks at the name, so the run is valid.
            if not replacing:
                raise

    def end_predecessor(self, manifest: Manifest, document: Object, snapshot: SnapshotArchive | None) -> None:
        """Ends the run of the same name, if there is one. The new `document` inherits its `keepClusterSeconds`."""
        spec = manifest.run.spec
        old_run = self.kubectl.json("get", "--ignore-not-found", RESOURCE, manifest.run.metadata.name)
        if not old_run:
            return
        if seconds := old_run["spec"].get("keepClusterSeconds"):
            document["spec"].setdefault("keepClusterSeconds", seconds)
        replaced = [*pruning.replaced_folders(old_run), pruning.folder_name(old_run)][-_MAX_REPLACED:]
        annotations = document["metadata"].get("annotations") or {}
        document["metadata"]["annotations"] = annotations | {REPLACED_ANNOTATION: ",".join(replaced)}
        same_storage = spec.storage and storage_of(old_run) == spec.storage.document()
        if snapshot and same_storage and "reader" in old_run.get("status", {}):
            self._upload(old_run, manifest, snapshot)
        replace.stop_and_delete(self.kubectl, old_run, spec)

    def create(self, manifest: Manifest, document: Object, snapshot: SnapshotArchive | None) -> Object:
        """Creates the run, and uploads its snapshot if that is still to do."""
        if not snapshot or (manifest.run.spec.storage, snapshot.digest) in self._uploaded:
            return self._create(document)
        suspended_spec = document["spec"] | {"suspend": True}
        run = self._create(document | {"spec": suspended_spec})
        try:
            run_with_reader = wait_for_reader(self.kubectl, run, "upload the code")
            self._upload(run_with_reader, manifest, snapshot)
            return self.kubectl.set_suspend(run, manifest.run.spec.suspend)
        except BaseException:
            with suppress(KubectlError):  # Without its code it could never start, and would only block its name.
                self.kubectl("delete", RESOURCE, run["metadata"]["name"])
            raise

    def _upload(self, run: Object, manifest: Manifest, snapshot: SnapshotArchive) -> None:
        """Uploads the snapshot to the manifest's storage, through a pod of `run`."""
        storage = manifest.run.spec.storage
        assert storage
        if (storage, snapshot.digest) in self._uploaded:
            return
        with StorageClient(self.kubectl) as client:
            client.upload(run, snapshot.file, snapshot.digest, archive_path(storage.root, snapshot.digest))
        self._uploaded.add((storage, snapshot.digest))

    def _create(self, document: Object, *flags: str) -> Object:
        try:
            return self.kubectl.json("create", "--filename=-", *flags, body=document)
        except KubectlError as error:
            if "AlreadyExists" not in str(error):
                raise
            name = document["metadata"]["name"]
            raise _RunExistsError(
                f"a run named {name} exists; choose another --name, or take its place with --replace"
            ) from None
