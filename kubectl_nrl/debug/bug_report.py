"""Gathers what is known of a run into a zip. A part that cannot be had is noted, and the rest goes on."""

import json
import platform
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

import yaml

from kubectl_nrl.cluster.kubectl import Kubectl, Object, pods_selector
from kubectl_nrl.debug.redaction import Redactor
from kubectl_nrl.storage.client import FileRange, StorageClient, run_directory
from nrl_api import __version__
from nrl_api.errors import UserError
from nrl_api.schema import yaml_text
from nrl_operator.transfer.queries import ListFiles

_FILE_BYTES = 2**22  # From the end of each log, and of the metrics.
_ATTEMPTS = 20
_PODS = 16
_POD_LINES = 1000


class BugReport:
    def __init__(self, kubectl: Kubectl, run: Object, archive: zipfile.ZipFile) -> None:
        self._kubectl = kubectl
        self._run = run
        self._archive = archive
        self._redactor = Redactor(run["spec"])
        self._uids = {run["metadata"]["uid"]}
        self.gaps: list[str] = []

    def write(self) -> None:
        self._document("rlrun.yaml", self._run)
        self._versions()
        with self._part("pods.yaml"):
            self._pod_logs(self._objects("pods", "pods.yaml"))
        with self._part("raycluster.yaml"):
            self._objects("rayclusters.ray.io", "raycluster.yaml")
        with self._part("events.yaml"):
            self._events()
        with self._part("the run directory"), StorageClient(self._kubectl) as storage:
            self._files(storage)
        self._text("gaps.txt", "".join(f"{gap}\n" for gap in self.gaps))

    def _versions(self) -> None:
        versions = {"nrl": __version__, "python": platform.python_version(), "system": platform.platform()}
        cluster: Object = {}
        with self._part("the versions of Kubernetes"):
            cluster = self._kubectl.json("version")
        operator = self._run.get("status", {}).get("reader", {}).get("image")
        self._document("versions.yaml", versions | {"operator": operator, "kubernetes": cluster})

    def _objects(self, kind: str, file: str) -> list[Object]:
        found: list[Object] = self._kubectl.json("get", kind, pods_selector(self._run))["items"]
        self._uids |= {each["metadata"]["uid"] for each in found}
        self._document(file, {"items": found})
        return found

    def _pod_logs(self, pods: list[Object]) -> None:
        """Those in trouble come first."""
        pods = sorted(pods, key=lambda pod: all(c["ready"] for c in pod.get("status", {}).get("containerStatuses", ())))
        for name in (pod["metadata"]["name"] for pod in pods[:_PODS]):
            with self._part(file := f"pods/{name}.log"):
                data = self._kubectl("logs", name, "--all-containers", "--prefix", f"--tail={_POD_LINES}")
                self._text(file, data.decode(errors="replace"))
        if len(pods) > _PODS:
            self.gaps.append(f"pods/: only {_PODS} of {len(pods)} pods")

    def _events(self) -> None:
        """Also of pods that are gone, which only their names tie to the run."""
        name = re.escape(self._run["metadata"]["name"])
        ours = re.compile(
            rf"{name}(-(head|(trainer(-\d+)?|rollout|rewards|auxiliary)-worker|preflight|reader)-[-a-z0-9]+)?"
        )
        events = [
            event
            for event in self._kubectl.json("get", "events")["items"]
            if (about := event["involvedObject"]).get("uid") in self._uids or ours.fullmatch(about.get("name", ""))
        ]
        self._document("events.yaml", {"items": events})

    def _files(self, storage: StorageClient) -> None:
        directory = run_directory(self._run)
        sizes = storage.query(self._run, f"{directory}/logs", ListFiles()).sizes
        logs = {name: int(m[1]) for name in sizes if (m := re.fullmatch(r"attempt-([0-9]+)(\.log|-stacks\.txt)", name))}
        first = max(logs.values(), default=0) - _ATTEMPTS + 1
        if first > 1:
            self.gaps.append(f"logs/: only from attempt {first} on")
        # One byte more than stays tells that there was more.
        wanted = {name: min(sizes[name], _FILE_BYTES + 1) for name, attempt in logs.items() if attempt >= first}
        with self._part("logs/"):
            parts = [FileRange(name, sizes[name] - size, size) for name, size in wanted.items()]
            blocks = storage.stream(self._run, f"{directory}/logs", parts)
            for name, size in wanted.items():
                data = b""
                while len(data) < size:
                    data += next(blocks)
                self._ending(f"logs/{name}", data)
        with self._part("metrics.jsonl"):
            self._ending("metrics.jsonl", self._contents(storage, "metrics.jsonl"))
        with self._part("run.yaml"):
            try:
                record = json.loads(json.dumps(yaml.safe_load(self._contents(storage, "run.yaml")), default=str))
            except (yaml.YAMLError, ValueError, TypeError):
                raise UserError("it is damaged") from None
            self._document("run.yaml", record)

    def _contents(self, storage: StorageClient, name: str) -> bytes:
        if data := storage.contents(self._run, f"{run_directory(self._run)}/{name}", last=_FILE_BYTES + 1):
            return data
        raise UserError("the run has not written it")

    def _ending(self, file: str, data: bytes) -> None:
        if len(data) > _FILE_BYTES:
            data = data.partition(b"\n")[2]  # Half a secret would not be known for one.
            self.gaps.append(f"{file}: only its last {_FILE_BYTES // 2**20} MiB")
        self._text(file, data.decode(errors="replace"))

    def _text(self, file: str, text: str) -> None:
        self._archive.writestr(file, self._redactor.text(text))

    def _document(self, file: str, document: Object) -> None:
        self._archive.writestr(file, yaml_text.dump(self._redactor.document(document)))

    @contextmanager
    def _part(self, what: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.gaps.append(f"{what}: {error}")
