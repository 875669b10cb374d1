"""`kubectl nrl download` downloads a run's results."""

from pathlib import Path
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import RECONNECT_SECONDS, Kubectl
from kubectl_nrl.output import terminal


def download(
    name: options.RunOrDirectory,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="STEP|latest|best", help="That checkpoint's weights, in Hugging Face format.")
    ] = None,
    logs: Annotated[bool, typer.Option("--logs", help="The log of every attempt.")] = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="The metrics of every step, as JSON lines.")] = False,
    evaluations: Annotated[bool, typer.Option("--evaluations", help="Every evaluation, as JSON lines.")] = False,
    traces: Annotated[bool, typer.Option("--traces", help="The profiler's traces of training.traceSteps.")] = False,
    rollouts: Annotated[bool, typer.Option("--rollouts", help="Every stored completion, as Parquet files.")] = False,
    buffer: Annotated[bool, typer.Option("--buffer", help="The buffer's files, or its SQLite file.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PATH", help="The folder or file to make.")
    ] = None,
    claim: options.Claim = None,
    secret: options.Secret = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Download a run's model, or else a checkpoint, its logs or its metrics, also once its pods are gone."""
    if sum([checkpoint is not None, logs, metrics, evaluations, traces, rollouts, buffer]) > 1:
        raise typer.BadParameter(
            "give only one of --checkpoint, --logs, --metrics, --evaluations, --traces, --rollouts and --buffer"
        )
    if checkpoint is not None:
        options.checkpoint_selector(checkpoint)
    from kubectl_nrl.storage import downloads
    from kubectl_nrl.storage.results import open_results

    kubectl = Kubectl(namespace, context, kubeconfig)
    flag_by_part = {"logs": logs, "traces": traces, "metrics": metrics, "evaluations": evaluations}
    flag_by_part |= {"rollouts": rollouts, "buffer": buffer}
    part = next((part for part, is_set in flag_by_part.items() if is_set), "model")
    with open_results(kubectl, name, claim=claim, secret=secret, retry_seconds=RECONNECT_SECONDS) as (storage, run):
        target = downloads.download(storage, run, part, checkpoint, output)
    terminal.say(str(target))
