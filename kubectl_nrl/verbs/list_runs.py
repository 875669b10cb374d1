from collections.abc import Sequence
from typing import Annotated

import typer

from kubectl_nrl import options, terminal
from kubectl_nrl.kubectl import Kubectl, Object
from nrl_api.names import RESOURCE

_HEADINGS = ["NAMESPACE", "NAME", "PHASE", "STEP", "REWARD", "CHECKPOINT", "AGE", "MESSAGE"]


def list_runs(
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A", help="List every namespace's runs.")] = False,
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """List runs."""
    runs = Kubectl(namespace, context, kubeconfig).json("get", RESOURCE, f"--all-namespaces={everywhere}")
    if output:
        options.show(runs, output)
    elif runs["items"]:
        rows: list[Sequence[object]] = [_HEADINGS, *map(_row, runs["items"])]
        terminal.say(terminal.table(rows if everywhere else [row[1:] for row in rows]))
    else:
        terminal.note("No runs found." if everywhere else "No runs in this namespace.")


def _row(run: Object) -> list[object]:
    metadata, status = run["metadata"], run.get("status", {})
    progress = status.get("progress")
    return [
        metadata["namespace"],
        metadata["name"],
        status.get("phase"),
        "/".join(str(progress[key]) for key in ("step", "totalSteps") if key in progress) if progress else None,
        (progress or {}).get("metrics", {}).get("reward"),
        next((checkpoint["step"] for checkpoint in status.get("checkpoints", ())), None),
        terminal.age(metadata["creationTimestamp"]),
        status.get("message"),
    ]
