"""Launches and finds runs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kubectl_nrl.client.run import Run, Settings, overrides_of
from kubectl_nrl.client.table import Table
from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.launch.preparation import prepare
from kubectl_nrl.launch.submit import submit
from kubectl_nrl.manifest import comparison, sweep
from kubectl_nrl.manifest.loading import load_runs, warn_of_fields_without_effect
from kubectl_nrl.manifest.overrides import Override, override_of
from kubectl_nrl.storage.results import find_run
from nrl_api.errors import UserError
from nrl_api.names import RESOURCE

ManifestSource = str | os.PathLike[str] | Mapping[str, Any]  # A file, or a manifest whose paths start from here.


class Client:
    """A namespace of a cluster, as `kubectl` reaches it with these flags."""

    def __init__(self, namespace: str | None = None, context: str | None = None, kubeconfig: str | None = None) -> None:
        self._kubectl = Kubectl(namespace, context, kubeconfig)

    def launch(
        self, manifest: ManifestSource, set: Settings | None = None, *, name: str | None = None, replace: bool = False
    ) -> Run:
        """Uploads the code, creates the run, and returns at once. `set` changes fields, as `--set` does."""
        (run,) = self._launch(manifest, overrides_of(set), name, replacing=replace)
        return run

    def sweep(
        self,
        manifest: ManifestSource,
        values: Mapping[str, Sequence[object]],
        set: Settings | None = None,
        *,
        name: str | None = None,
    ) -> list[Run]:
        """Launches a run for each combination of the fields' `values`."""
        if texts := [path for path, options in values.items() if isinstance(options, str)]:
            raise UserError(f"{texts[0]}: give a list of values, or put the one value into set")
        axes = [override_of(path, *options) for path, options in values.items()]
        return self._launch(manifest, [*overrides_of(set), *axes], name, replacing=False)

    def get(self, name: str | os.PathLike[str]) -> Run:
        """Returns the run of that name, or a run directory by its name, path or URI."""
        run = Run(self._kubectl, os.fspath(name))
        find_run(self._kubectl, run.name)
        return run

    def runs(self, selector: str | None = None) -> list[Run]:
        """Returns the namespace's runs, or those with the labels, such as `nrl.dev/sweep=gsm8k`."""
        return [Run(self._kubectl, run["metadata"]["name"]) for run in self._list(selector)]

    def compare(self, selector: str) -> Table:
        """Returns a row for each selected run, with its swept values as text and its best evaluation."""
        runs = self._list(selector)
        rows = []
        for run, swept in zip(runs, comparison.swept_values(runs), strict=True):
            best = comparison.best_of(run)
            result = {"metric": best.metric, "best": best.value, "bestStep": best.step} if best else {}
            rows.append(
                {"name": run["metadata"]["name"], "phase": run.get("status", {}).get("phase"), **swept, **result}
            )
        return Table(rows)

    def _list(self, selector: str | None) -> list[Object]:
        return list(self._kubectl.json("get", RESOURCE, f"--selector={selector or ''}")["items"])

    def _launch(
        self, manifest: ManifestSource, overrides: list[Override], name: str | None, *, replacing: bool
    ) -> list[Run]:
        source = dict(manifest) if isinstance(manifest, Mapping) else str(Path(manifest))
        kubectl, manifests = prepare(self._kubectl, load_runs(source, sweep.checked(overrides), name))
        warn_of_fields_without_effect(manifests)
        return [
            Run(replace(kubectl, namespace=run["metadata"]["namespace"]), run["metadata"]["name"], manifests[0].folder)
            for run in submit(kubectl, manifests, replacing=replacing)
        ]
