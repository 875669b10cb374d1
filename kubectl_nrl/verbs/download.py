import re
from pathlib import Path
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import PATIENCE_SECONDS, Kubectl
from kubectl_nrl.output import terminal


def download(
    name: options.Run,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="STEP|latest|best", help="That checkpoint's weights, in Hugging Face format.")
    ] = None,
    logs: Annotated[bool, typer.Option("--logs", help="The log of every attempt.")] = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="The metrics of every step, as JSON lines.")] = False,
    evaluations: Annotated[bool, typer.Option("--evaluations", help="Every evaluation, as JSON lines.")] = False,
    traces: Annotated[bool, typer.Option("--traces", help="The profiler's traces of training.traceSteps.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PATH", help="The folder or file to make.")
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Download a run's model, or else a checkpoint, its logs or its metrics, also once its pods are gone."""
    if (checkpoint is not None) + logs + metrics + evaluations + traces > 1:
        raise typer.BadParameter("give only one of --checkpoint, --logs, --metrics, --evaluations and --traces")
    if checkpoint is not None and not re.fullmatch(r"[0-9]{1,12}|latest|best", checkpoint):
        raise typer.BadParameter(f"--checkpoint takes a step, latest or best, and not {checkpoint!r}")
    from kubectl_nrl.storage import atomic_write, checkpoints
    from kubectl_nrl.storage.client import StorageClient
    from kubectl_nrl.storage.downloads import Downloader

    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.get_run(name)
    kinds = {"logs": logs, "traces": traces, "metrics.jsonl": metrics, "evaluations.jsonl": evaluations}
    kind = next(filter(kinds.get, kinds), "model")
    target = output.expanduser() if output else Path(f"{name}-{kind}")
    if output or not checkpoint:
        atomic_write.require_free(target)
    with StorageClient(kubectl, patience=PATIENCE_SECONDS) as storage:
        downloads = Downloader(storage, run)
        if checkpoint:
            entry = checkpoints.hold(storage, run, checkpoint)
            target = target if output else Path(f"{name}-step-{entry.step}")
            downloads.checkpoint(entry, target)
        elif metrics or evaluations:
            downloads.rows(kind, target)
        elif logs or traces:
            downloads.folder(kind, target)
        else:
            downloads.model(target)
    terminal.say(str(target))
