"""All that the pages work with. One serves every browser tab."""

import json
import secrets
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.doctor.checkup import check_placement
from kubectl_nrl.doctor.finding import Finding
from kubectl_nrl.form.cluster_options import ClusterOptions
from kubectl_nrl.form.state import FormState
from kubectl_nrl.ui.background import BackgroundCache, CachedResult, every
from kubectl_nrl.ui.cluster_runs import ClusterRuns
from kubectl_nrl.ui.command import VerbProcess
from kubectl_nrl.ui.local_runs import LocalRuns
from kubectl_nrl.ui.run_view import RunView
from nrl_api.rlrun import RLRun
from nrl_api.schema.markers import Affects, fields_marked
from nrl_api.spec.root import Spec
from nrl_operator.transfer.queries import Query, ResponseT

POLL_SECONDS = 2
_SHAPES_PODS = {field.names[0] for field in fields_marked(Spec, Affects.PLACEMENT)}


class AppContext:
    def __init__(self, kubectl: Kubectl, first: FormState, home: Path) -> None:
        config = kubectl.kubeconfig and str(Path(kubectl.kubeconfig).absolute())  # A launch works in another folder.
        self._kubectl = replace(kubectl, kubeconfig=config)
        self.sheets: dict[str, FormState] = {}  # What forms begin with, by id. Edits are made to copies.
        self.first_id = self.add_sheet(first)
        self.local, self._cluster = LocalRuns(home), ClusterRuns(self._kubectl)
        self._background = BackgroundCache()
        self._changes = 0
        self._preview: tuple[object, VerbProcess] | None = None

    def add_sheet(self, sheet: FormState) -> str:
        """The id is random, so that a tab does not replay its edits on another sheet after a restart."""
        sheet_id = secrets.token_hex(8)
        self.sheets[sheet_id] = sheet
        return sheet_id

    def offers(self, namespace: str | None, *, refresh: bool) -> CachedResult[ClusterOptions]:
        """Its error says why there is no cluster."""
        kubectl = replace(self._kubectl, namespace=self._kubectl.namespace or namespace)
        if not refresh:
            return self._background.peek(kubectl)
        return self._background.get(kubectl, lambda: ClusterOptions.of(kubectl), every(60), wait=0)

    def fit(self, run: RLRun, *, refresh: bool) -> CachedResult[list[Finding]]:
        """It lists all pods of the cluster, so it is not done for every edit, nor often."""
        key = (run.spec.model_dump_json(include=_SHAPES_PODS), run.metadata.namespace)
        if not refresh:
            return self._background.peek(key)
        return self._background.get(key, lambda: check_placement(self._kubectl, run), every(300), wait=0)

    def cluster_runs(self) -> CachedResult[list[RunView]]:
        return self._background.get("cluster", self._cluster.all, self._now())

    def local_runs(self) -> CachedResult[list[RunView]]:
        return self._background.get("local", self.local.all, self._now())

    def run(self, key: str) -> CachedResult[RunView]:
        runs = self.local if key.startswith("/") else self._cluster
        return self._background.get(("run", key), lambda: runs.one(key), self._now())

    def ask(self, run: RunView, question: Query[ResponseT], version: Hashable = None) -> CachedResult[ResponseT]:
        if not run.has_files:
            return CachedResult()
        return self._background.get(_key(run, question), lambda: run.ask(question), (run.version, version), wait=1.5)

    def knows(self, run: RunView, question: Query[ResponseT]) -> bool:
        return self._background.peek(_key(run, question)).value is not None

    def changed(self) -> None:
        """So that the next look is a fresh one."""
        self._changes += 1

    def launch(self, manifest: str, folder: Path) -> tuple[str, list[str]]:
        """The new run's key, and what `launch` had to remark."""
        command = VerbProcess("launch", "--output=json", *self._kubectl.command()[1:], manifest=manifest, folder=folder)
        metadata = json.loads(command.finish())["metadata"]
        return f"{metadata['namespace']}/{metadata['name']}", command.notes

    def start_preview(self, subject: object, manifest: str, folder: Path) -> None:
        """It reads every row, so only one goes on at a time."""
        self._end_preview()
        self._preview = subject, VerbProcess("data", manifest=manifest, folder=folder)

    def preview(self, subject: object) -> VerbProcess | None:
        """The last preview, if it was started with an equal `subject`."""
        return self._preview[1] if self._preview and self._preview[0] == subject else None

    def close(self) -> None:
        self._end_preview()
        self._cluster.close()
        self.local.close()

    def _end_preview(self) -> None:
        if self._preview:
            self._preview[1].process.terminate()

    def _now(self) -> Hashable:
        return every(POLL_SECONDS / 2), self._changes


def _key(run: RunView, question: Query[ResponseT]) -> Hashable:
    return run.key, run.metadata.get("uid"), repr(question)
