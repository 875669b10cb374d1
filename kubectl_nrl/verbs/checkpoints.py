"""`kubectl nrl checkpoints` lists a run's checkpoints."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal

if TYPE_CHECKING:
    from kubectl_nrl.storage.checkpoints import CheckpointEntry

_HEADINGS = ["STEP", "SIZE", "REWARD", "BEST", "STATE", "PATH"]


def checkpoints(
    name: options.Run,
    output: options.JsonOutput = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """List a run's checkpoints, newest first, also once its pods are gone."""
    from kubectl_nrl.storage.checkpoints import list_entries
    from kubectl_nrl.storage.client import StorageClient

    kubectl = Kubectl(namespace, context, kubeconfig)
    with StorageClient(kubectl) as storage:
        entries = list_entries(storage, kubectl.get_run(name))
    if output:
        print(json.dumps(list(map(asdict, entries)), indent=2))
    elif entries:
        terminal.say(terminal.table([_HEADINGS, *map(_row, entries)]))
        for entry in entries:
            if entry.damage:
                terminal.note(f"Step {entry.step} is damaged: {' '.join(entry.damage.split())}")
    else:
        terminal.note(f"{name} has no checkpoints.")


def _row(entry: "CheckpointEntry") -> list[object]:
    size = None if entry.size is None else terminal.size(entry.size)
    reward = None if entry.reward is None else f"{entry.reward:.4g}"
    return [entry.step, size, reward, "best" if entry.best else None, entry.state, entry.path]
