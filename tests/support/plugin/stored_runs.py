"""Runs with real files in a real storage, behind the stand-in kubectl of `stored_kubectl.py`."""

import hashlib
import json
import os
import sys
import uuid
from pathlib import Path

from kubectl_nrl.cluster import kubectl
from kubectl_nrl.storage import client
from nrl_api.storage import fs
from nrl_api.storage.records import CheckpointManifest, RunRecord, StoredFile
from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import CHECKOUT, manifest

THEN = "2026-01-01T00:00:00Z"


def attempt(number, outcome="Failed"):
    fields = {"number": number, "specHash": "a", "startedAt": THEN, "cluster": 1, "head": {"uid": "h", "restarts": 0}}
    return fields | ({"outcome": outcome} if outcome else {})


class StandIn:
    """A fake cluster in `folder`, whose kubectl comes first on the PATH. Its runs are stored there, or at `uri`."""

    def __init__(self, folder, monkeypatch, uri=None):
        self._file = folder / "state.json"
        self.out = folder / "out"
        self.root = f"{uri}/{uuid.uuid4().hex}" if uri else str(folder / "workspace")
        lists = ("rlrun", "pod", "calls", "created", "faults", "forbidden", "later")
        self._file.write_text(json.dumps({name: [] for name in lists} | {"sent": 0}))
        program = folder / "kubectl"
        program.write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -IS "{Path(__file__).with_name("stored_kubectl.py")}" "$@"'
        )
        program.chmod(0o755)
        self.out.mkdir()
        monkeypatch.chdir(self.out)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("STAND_IN_HOME", str(folder))
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(CHECKOUT / part) for part in ("crds", "operator")))
        for module in (kubectl, client):
            monkeypatch.setattr(module, "POLL_SECONDS", 0)

    def __getitem__(self, key):
        return json.loads(self._file.read_text())[key]

    def set(self, **changes):
        self._file.write_text(json.dumps(json.loads(self._file.read_text()) | changes))

    def run(self, name="demo", phase="Succeeded", namespace="default", spec=None, **status):
        """Adds a run, and returns its directory."""
        uid = hashlib.sha256(name.encode()).hexdigest()
        place = {"storage": {"claimName": None, "uri": self.root}} if "://" in self.root else {}
        run = manifest(name, **place | (spec or {}))
        run["metadata"] |= {"namespace": namespace, "uid": uid, "generation": 1, "creationTimestamp": THEN}
        directory = f"{self.root}/runs/{name}-{uid[:8]}"
        base = {"observedGeneration": 1, "reader": {"image": "operator"}, "attempts": [attempt(1)]}
        run["status"] = base | {"phase": phase, "runDirectory": directory} | status
        self.set(rlrun=[*self["rlrun"], run])
        run_directory = RunDirectory(directory)
        run_directory.write_record(
            RunRecord(format_version=1, name=name, uid=uid, spec={}, versions={}, fingerprints={})
        )
        run_directory.take_over(1)
        return run_directory

    def head(self, uid, **fields):
        labels = {"nrl.dev/uid": uid, "nrl.dev/role": "head"}
        metadata = {"name": "demo-head-x", "uid": "head", "namespace": "default", "labels": labels} | fields
        status = {"conditions": [{"type": "Ready", "status": "True"}]}
        self.set(pod=[{"metadata": metadata, "spec": {}, "status": status}])


def write_checkpoint(directory, step, files, reward=0.0):
    temporary = directory.checkpoints.begin(step, 1)
    for name, data in files.items():
        fs.replace(temporary / name, data)
    listed = {name: StoredFile(size=len(data), sha256=hashlib.sha256(data).hexdigest()) for name, data in files.items()}
    directory.checkpoints.commit(
        temporary, CheckpointManifest(step=step, cursor=0, metrics={"reward": reward}, files=listed)
    )


def export(directory, files):
    with directory.new_model(1, 1, list(files)) as folder:
        for name, data in files.items():
            fs.replace(folder / name, data)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
