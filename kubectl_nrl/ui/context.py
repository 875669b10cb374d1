"""The state that the pages and the form's handlers share."""

import json
import secrets
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.doctor.checkup import check_placement
from kubectl_nrl.doctor.finding import Finding
from kubectl_nrl.form.cluster_options import ClusterOptions
from kubectl_nrl.form.state import FormState
from kubectl_nrl.ui.background import BackgroundCache, CachedResult, every
from kubectl_nrl.ui.cluster_runs import ClusterRuns
from kubectl_nrl.ui.local_runs import LocalRuns
from kubectl_nrl.ui.run_view import RunView, is_local_key
from kubectl_nrl.ui.verb_process import VerbProcess
from nrl_api.rlrun import RLRun
from nrl_api.schema.markers import Affects, fields_marked
from nrl_api.spec.root import Spec
from nrl_operator.transfer.queries import Query, ResponseT

POLL_SECONDS = 2
_SHAPES_PODS = {field.names[0] for field in fields_marked(Spec, Affects.PLACEMENT)}


class _PreviewJob(NamedTuple):
    inputs: object
    command: VerbProcess


class AppContext:
    """Gives the web UI its runs, cached reads of the cluster, and the forms' initial states. One serves every tab."""

    def __init__(self, kubectl: Kubectl, first_state: FormState, runs_folder: Path) -> None:
        if kubectl.kubeconfig:  # A launch works in another folder.
            kubectl = replace(kubectl, kubeconfig=str(Path(kubectl.kubeconfig).absolute()))
        self._kubectl = kubectl
        self.form_states: dict[str, FormState] = {}  # What forms begin with, by id. Edits are made to copies.
        self.first_state_id = self.add_form_state(first_state)
        self.local = LocalRuns(runs_folder)
        self._cluster = ClusterRuns(kubectl)
        self._cache = BackgroundCache()
        self._invalidations = 0
        self._preview: _PreviewJob | None = None

    def add_form_state(self, state: FormState) -> str:
        """Stores a state and returns its id. That is random, so no tab replays its edits on another after a restart."""
        state_id = secrets.token_hex(8)
        self.form_states[state_id] = state
        return state_id

    def cluster_options(self, namespace: str | None, *, refresh: bool) -> CachedResult[ClusterOptions]:
        """Returns what the cluster offers a form. The result's error says why there is no cluster."""
        kubectl = replace(self._kubectl, namespace=self._kubectl.namespace or namespace)
        if not refresh:
            return self._cache.peek(kubectl)
        return self._cache.get(kubectl, lambda: ClusterOptions.fetch(kubectl), every(60), wait=0)

    def placement_findings(self, run: RLRun, *, refresh: bool) -> CachedResult[list[Finding]]:
        """Returns whether the run's pods could start.

        The check lists all pods of the cluster, so it is repeated seldom, and only for edits that change the pods.
        """
        key = (run.spec.model_dump_json(include=_SHAPES_PODS), run.metadata.namespace)
        if not refresh:
            return self._cache.peek(key)
        return self._cache.get(key, lambda: check_placement(self._kubectl, run), every(300), wait=0)

    def cluster_runs(self) -> CachedResult[list[RunView]]:
        return self._cache.get("cluster", self._cluster.list_all, self._runs_version())

    def local_runs(self) -> CachedResult[list[RunView]]:
        return self._cache.get("local", self.local.list_all, self._runs_version())

    def run(self, key: str) -> CachedResult[RunView]:
        runs = self.local if is_local_key(key) else self._cluster
        return self._cache.get(("run", key), lambda: runs.get(key), self._runs_version())

    def query(self, run: RunView, query: Query[ResponseT], version: Hashable = None) -> CachedResult[ResponseT]:
        """Queries a run's directory. The response is cached until the run's files or `version` change."""
        if not run.has_files:
            return CachedResult()
        return self._cache.get(_query_key(run, query), lambda: run.query(query), (run.version, version), wait=1.5)

    def has_response(self, run: RunView, query: Query[ResponseT]) -> bool:
        return self._cache.peek(_query_key(run, query)).value is not None

    def invalidate_runs(self) -> None:
        """Makes the next read of any run a fresh one."""
        self._invalidations += 1

    def launch_on_cluster(self, manifest: str, folder: Path) -> tuple[str, list[str]]:
        """Runs `launch`, and returns the new run's key and the notes that it printed."""
        kubectl_flags = self._kubectl.command()[1:]
        process = VerbProcess("launch", "--output=json", *kubectl_flags, manifest=manifest, folder=folder)
        metadata = json.loads(process.wait())["metadata"]
        return f"{metadata['namespace']}/{metadata['name']}", process.notes

    def start_preview(self, inputs: object, manifest: str, folder: Path) -> None:
        """Starts `kubectl nrl data`. It reads every row, so the previous one is ended first."""
        self._end_preview()
        self._preview = _PreviewJob(inputs, VerbProcess("data", manifest=manifest, folder=folder))

    def preview_process(self, inputs: object) -> VerbProcess | None:
        """Returns the last preview, if it was started with equal `inputs`."""
        preview = self._preview
        return preview.command if preview and preview.inputs == inputs else None

    def close(self) -> None:
        self._end_preview()
        self._cluster.close()
        self.local.close()

    def _end_preview(self) -> None:
        if self._preview:
            self._preview.command.process.terminate()

    def _runs_version(self) -> Hashable:
        return every(POLL_SECONDS / 2), self._invalidations


def _query_key(run: RunView, query: Query[ResponseT]) -> Hashable:
    return run.key, run.metadata.get("uid"), repr(query)
