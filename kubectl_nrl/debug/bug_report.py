"""Gathers a run's objects, logs and versions into a zip, with secrets redacted."""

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
from kubectl_nrl.storage.results import is_directory, is_on_this_machine
from nrl_api import __version__
from nrl_api.errors import UserError
from nrl_api.schema import yaml_text
from nrl_operator.transfer.queries import ListFiles

_MAX_FILE_BYTES = 2**22  # Taken from the end of each log, and of the metrics.
_MAX_ATTEMPTS = 20
_MAX_PODS = 16
_MAX_POD_LOG_LINES = 1000


class BugReport:
    """Writes the report of one run. A part that cannot be had is noted in `gaps`, and the rest is still written."""

    def __init__(self, kubectl: Kubectl, storage: StorageClient, run: Object, archive: zipfile.ZipFile) -> None:
        self._kubectl = kubectl
        self._storage = storage
        self._run = run
        self._archive = archive
        self._redactor = Redactor(run["spec"])
        self._uids = {run["metadata"]["uid"]}  # Of the objects in the report, whose events belong in it too.
        self.gaps: list[str] = []

    def write(self) -> None:
        self._add_yaml("rlrun.yaml", self._run)
        self._add_versions()
        if not is_directory(self._run):
            self._add_cluster_objects()
        storage = self._storage
        with self._optional("the run directory"):
            self._add_attempt_logs(storage)
            with self._optional("metrics.jsonl"):
                self._add_tail("metrics.jsonl", self._read_tail(storage, "metrics.jsonl"))
            with self._optional("run.yaml"):
                self._add_run_record(storage)
        self._add_text("gaps.txt", "".join(f"{gap}\n" for gap in self.gaps))

    def _add_cluster_objects(self) -> None:
        with self._optional("pods.yaml"):
            pods = self._add_objects("pods", "pods.yaml")
            self._add_pod_logs(pods)
        with self._optional("raycluster.yaml"):
            self._add_objects("rayclusters.ray.io", "raycluster.yaml")
        with self._optional("events.yaml"):
            self._add_events()

    def _add_versions(self) -> None:
        versions: Object = {
            "nrl": __version__,
            "python": platform.python_version(),
            "system": platform.platform(),
            "operator": self._run.get("status", {}).get("reader", {}).get("image"),
            "kubernetes": {},
        }
        if not is_on_this_machine(self._run):
            with self._optional("the versions of Kubernetes"):
                versions["kubernetes"] = self._kubectl.json("version")
        self._add_yaml("versions.yaml", versions)

    def _add_objects(self, resource: str, file: str) -> list[Object]:
        objects: list[Object] = self._kubectl.json("get", resource, pods_selector(self._run))["items"]
        self._uids |= {item["metadata"]["uid"] for item in objects}
        self._add_yaml(file, {"items": objects})
        return objects

    def _add_pod_logs(self, pods: list[Object]) -> None:
        unready_first = sorted(pods, key=_all_containers_ready)
        for pod in unready_first[:_MAX_PODS]:
            name = pod["metadata"]["name"]
            file = f"pods/{name}.log"
            with self._optional(file):
                log = self._kubectl("logs", name, "--all-containers", "--prefix", f"--tail={_MAX_POD_LOG_LINES}")
                self._add_text(file, log.decode(errors="replace"))
        if len(pods) > _MAX_PODS:
            self.gaps.append(f"pods/: only {_MAX_PODS} of {len(pods)} pods")

    def _add_events(self) -> None:
        # Only their names tie pods that are gone to the run.
        run_name = re.escape(self._run["metadata"]["name"])
        our_names = re.compile(
            rf"{run_name}(-(head|(trainer(-\d+)?|rollout|rewards|auxiliary)-worker|preflight|reader)-[-a-z0-9]+)?"
        )
        events = []
        for event in self._kubectl.json("get", "events")["items"]:
            involved = event["involvedObject"]
            if involved.get("uid") in self._uids or our_names.fullmatch(involved.get("name", "")):
                events.append(event)
        self._add_yaml("events.yaml", {"items": events})

    def _add_attempt_logs(self, storage: StorageClient) -> None:
        folder = f"{run_directory(self._run)}/logs"
        sizes = storage.query(self._run, folder, ListFiles()).sizes
        attempt_of_file = {}
        for name in sizes:
            if match := re.fullmatch(r"attempt-([0-9]+)(\.log|-stacks\.txt)", name):
                attempt_of_file[name] = int(match[1])
        first_attempt = max(attempt_of_file.values(), default=0) - _MAX_ATTEMPTS + 1
        if first_attempt > 1:
            self.gaps.append(f"logs/: only from attempt {first_attempt} on")
        tails = []
        for name, attempt in attempt_of_file.items():
            if attempt >= first_attempt:
                size = min(sizes[name], _MAX_FILE_BYTES + 1)  # The extra byte tells `_add_tail` that there was more.
                tails.append(FileRange(name, sizes[name] - size, size))
        with self._optional("logs/"):
            blocks = storage.stream(self._run, folder, tails)
            for tail in tails:
                data = b""
                while len(data) < tail.size:
                    data += next(blocks)
                self._add_tail(f"logs/{tail.name}", data)

    def _add_run_record(self, storage: StorageClient) -> None:
        try:
            parsed = yaml.safe_load(self._read_tail(storage, "run.yaml"))
            record = json.loads(json.dumps(parsed, default=str))  # This makes text of YAML's own types, such as dates.
        except (yaml.YAMLError, ValueError, TypeError):
            raise UserError("it is damaged") from None
        self._add_yaml("run.yaml", record)

    def _read_tail(self, storage: StorageClient, name: str) -> bytes:
        data = storage.contents(self._run, f"{run_directory(self._run)}/{name}", last_bytes=_MAX_FILE_BYTES + 1)
        if not data:
            raise UserError("the run has not written it")
        return data

    def _add_tail(self, file: str, data: bytes) -> None:
        if len(data) > _MAX_FILE_BYTES:
            data = data.partition(b"\n")[2]  # The first line is partial, and half a secret would not be recognized.
            self.gaps.append(f"{file}: only its last {_MAX_FILE_BYTES // 2**20} MiB")
        self._add_text(file, data.decode(errors="replace"))

    def _add_text(self, file: str, text: str) -> None:
        self._archive.writestr(file, self._redactor.text(text))

    def _add_yaml(self, file: str, document: Object) -> None:
        self._archive.writestr(file, yaml_text.dump(self._redactor.document(document)))

    @contextmanager
    def _optional(self, part: str) -> Iterator[None]:
        """Turns a failure to get `part` into a gap."""
        try:
            yield
        except UserError as error:
            self.gaps.append(f"{part}: {error}")


def _all_containers_ready(pod: Object) -> bool:
    return all(container["ready"] for container in pod.get("status", {}).get("containerStatuses", ()))
