"""`kubectl nrl download` downloads a run's results."""

import re
from pathlib import Path
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import RECONNECT_SECONDS, Kubectl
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
    if sum([checkpoint is not None, logs, metrics, evaluations, traces]) > 1:
        raise typer.BadParameter("give only one of --checkpoint, --logs, --metrics, --evaluations and --traces")
    if checkpoint is not None and not re.fullmatch(r"[0-9]{1,12}|latest|best", checkpoint):
        raise typer.BadParameter(f"--checkpoint takes a step, latest or best, and not {checkpoint!r}")
    from kubectl_nrl.storage import atomic_write, checkpoints
    from kubectl_nrl.storage.client import StorageClient
    from kubectl_nrl.storage.downloads import Downloader

    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.get_run(name)
    flag_by_source = {"logs": logs, "traces": traces, "metrics.jsonl": metrics, "evaluations.jsonl": evaluations}
    source = next((source for source, is_set in flag_by_source.items() if is_set), "model")
    target = output.expanduser() if output else Path(f"{name}-{source}")
    if output or not checkpoint:  # A checkpoint's default name has its step, which is not known yet.
        atomic_write.require_absent(target)
    with StorageClient(kubectl, retry_seconds=RECONNECT_SECONDS) as storage:
        downloader = Downloader(storage, run)
        if checkpoint:
            entry = checkpoints.hold(storage, run, checkpoint)
            target = target if output else Path(f"{name}-step-{entry.step}")
            downloader.checkpoint(entry, target)
        elif metrics or evaluations:
            downloader.json_lines(source, target)
        elif logs or traces:
            downloader.folder(source, target)
        else:
            downloader.model(target)
    terminal.say(str(target))
