"""`kubectl nrl checkpoints` lists a run's checkpoints."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal

if TYPE_CHECKING:
    from kubectl_nrl.storage.checkpoints import CheckpointEntry


def checkpoints(
    name: options.RunOrDirectory,
    output: options.JsonOutput = None,
    claim: options.Claim = None,
    secret: options.Secret = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """List a run's checkpoints, newest first, also once its pods are gone."""
    from kubectl_nrl.storage.checkpoints import list_entries
    from kubectl_nrl.storage.results import open_results
    from nrl_api.spec.recovery import Best

    kubectl = Kubectl(namespace, context, kubeconfig)
    with open_results(kubectl, name, claim=claim, secret=secret) as (storage, run):
        entries = list_entries(storage, run)
    if output:
        print(json.dumps(list(map(asdict, entries)), indent=2))
    elif entries:
        metric = Best.of_spec(run["spec"]).metric
        headings = ["STEP", "SIZE", metric.upper(), "BEST", "STATE", "PATH"]
        terminal.say(terminal.table([headings, *(_row(entry, metric) for entry in entries)]))
        for entry in entries:
            if entry.damage:
                terminal.note(f"Step {entry.step} is damaged: {' '.join(entry.damage.split())}")
    else:
        terminal.note(f"{name} has no checkpoints.")


def _row(entry: "CheckpointEntry", metric: str) -> list[object]:
    size = None if entry.size is None else terminal.size(entry.size)
    value = entry.reward if metric == "reward" else entry.score  # An older operator's pod gives no score.
    score = None if value is None else f"{value:.4g}"
    return [entry.step, size, score, "best" if entry.best else None, entry.state, entry.path]
