"""Creates runs on the cluster, with the code and the data that they need from this machine."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object, storage_of
from kubectl_nrl.launch import replace
from kubectl_nrl.launch.local_paths import LocalPaths, cluster_obstacles
from kubectl_nrl.launch.snapshot import SnapshotArchive, create_archive
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.storage.client import StorageClient
from nrl_api.errors import UserError
from nrl_api.names import RESOURCE
from nrl_api.spec.code import archive_path

_OPERATOR_SECONDS = 30


def submit(kubectl: Kubectl, manifests: Sequence[Manifest], *, replacing: bool = False) -> Iterator[Object]:
    """All are frozen and checked before the first is created, or any is replaced."""
    if obstacles := [each for manifest in manifests for each in cluster_obstacles(manifest)]:
        raise UserError(*dict.fromkeys(obstacles))
    with tempfile.TemporaryDirectory(prefix="nrl-") as scratch:
        launch = _Launch(kubectl, Path(scratch))
        snapshots = [launch.freeze(manifest) for manifest in manifests]
        for manifest in manifests if replacing or len(manifests) > 1 else ():
            launch.try_out(manifest, replacing)
        for manifest, snapshot in zip(manifests, snapshots, strict=True):
            document = manifest.run.as_written()
            if snapshot:
                document["spec"]["code"] = (document["spec"].get("code") or {}) | {"snapshot": snapshot.digest}
            if replacing:
                launch.make_way(manifest, document, snapshot)
            yield launch.create(manifest, document, snapshot)


@dataclass
class _Launch:
    kubectl: Kubectl
    scratch: Path
    _frozen: dict[str, SnapshotArchive | None] = field(default_factory=dict)
    _uploaded: set[tuple[object, str]] = field(default_factory=set)

    def create_archive(self, manifest: Manifest) -> SnapshotArchive | None:
        """A manifest that names a snapshot already, as one from `kubectl get` does, runs that one."""
        if (code := manifest.run.spec.code) and code.snapshot:
            return None
        if (needs := repr(LocalPaths.of(manifest))) not in self._frozen:
            self._frozen[needs] = create_archive(manifest, self.scratch / f"{len(self._frozen)}.tar.gz")
        return self._frozen[needs]

    def try_out(self, manifest: Manifest, replacing: bool) -> None:
        """The API server validates before it looks at the name."""
        with suppress(*[_Exists] * replacing):
            self._create(manifest.run.as_written(), "--dry-run=server")

    def make_way(self, manifest: Manifest, document: Object, snapshot: SnapshotArchive | None) -> None:
        spec = manifest.run.spec
        if not (old := self.kubectl.json("get", "--ignore-not-found", RESOURCE, manifest.run.metadata.name)):
            return
        if seconds := old["spec"].get("keepClusterSeconds"):
            document["spec"].setdefault("keepClusterSeconds", seconds)
        same_storage = spec.storage and storage_of(old) == spec.storage.document()
        if snapshot and same_storage and "reader" in old.get("status", {}):
            self._upload(old, manifest, snapshot)
        replace.retire(self.kubectl, old, spec)

    def create(self, manifest: Manifest, document: Object, snapshot: SnapshotArchive | None) -> Object:
        """To upload, the run comes first, stopped: the operator says which image to upload through."""
        if not snapshot or (manifest.run.spec.storage, snapshot.digest) in self._uploaded:
            return self._create(document)
        run = self._create(document | {"spec": document["spec"] | {"suspend": True}})
        try:
            self._upload(self._answered(run), manifest, snapshot)
            return self.kubectl.set_suspend(run, manifest.run.spec.suspend)
        except BaseException:
            with suppress(KubectlError):  # Without its code it could never start, and would only block its name.
                self.kubectl("delete", RESOURCE, run["metadata"]["name"])
            raise

    def _upload(self, run: Object, manifest: Manifest, snapshot: SnapshotArchive) -> None:
        place = manifest.run.spec.storage
        assert place
        if (place, snapshot.digest) not in self._uploaded:
            with StorageClient(self.kubectl) as storage:
                storage.upload(run, snapshot.file, snapshot.digest, archive_path(place.root, snapshot.digest))
            self._uploaded.add((place, snapshot.digest))

    def _create(self, document: Object, *flags: str) -> Object:
        try:
            return self.kubectl.json("create", "--filename=-", *flags, body=document)
        except KubectlError as error:
            if "AlreadyExists" not in str(error):
                raise
            name = document["metadata"]["name"]
            raise _Exists(
                f"a run named {name} exists; choose another --name, or take its place with --replace"
            ) from None

    def _answered(self, run: Object) -> Object:
        deadline = time.monotonic() + _OPERATOR_SECONDS
        for current in self.kubectl.watch(run):
            if "reader" in current.get("status", {}):
                return current
            if time.monotonic() > deadline:
                break
        raise UserError("cannot upload the code, since nrl's operator does not answer; is it running?")


class _Exists(UserError):
    pass
