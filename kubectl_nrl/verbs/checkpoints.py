import json
from dataclasses import asdict
from typing import Annotated, Literal

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal


def checkpoints(
    name: options.Run,
    output: Annotated[Literal["json"] | None, typer.Option("--output", "-o", help="Print them in this form.")] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """List a run's checkpoints, newest first, also once its pods are gone."""
    from kubectl_nrl.storage import checkpoints as shelf
    from kubectl_nrl.storage.client import StorageClient

    kubectl = Kubectl(namespace, context, kubeconfig)
    with StorageClient(kubectl) as storage:
        entries = shelf.entries(storage, kubectl.get_run(name))
    if output:
        print(json.dumps(list(map(asdict, entries)), indent=2))
    elif entries:
        rows = [
            [
                each.step,
                None if each.size is None else terminal.size(each.size),
                None if each.reward is None else f"{each.reward:.4g}",
                "best" if each.best else None,
                each.state,
                each.path,
            ]
            for each in entries
        ]
        terminal.say(terminal.table([["STEP", "SIZE", "REWARD", "BEST", "STATE", "PATH"], *rows]))
        for each in entries:
            if each.damage:
                terminal.note(f"Step {each.step} is damaged: {' '.join(each.damage.split())}")
    else:
        terminal.note(f"{name} has no checkpoints.")
