"""`kubectl nrl logs` prints a run's log."""

from typing import Annotated, Literal

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import RECONNECT_SECONDS, Kubectl


def logs(
    name: options.RunOrDirectory,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends or is stopped.")] = False,
    attempt: Annotated[int | None, typer.Option(min=1, help="Only this attempt's log.")] = None,
    role: Annotated[
        Literal["head", "trainer", "rollout", "rewards", "episodes", "auxiliary"] | None,
        typer.Option(help="Only this role's lines."),
    ] = None,
    service: Annotated[
        str | None, typer.Option(metavar="NAME", help="The output of one of spec.services, while its pods exist.")
    ] = None,
    tail: Annotated[int, typer.Option(min=-1, help="Begin with the last so many lines. -1: all.")] = -1,
    since: Annotated[str, typer.Option(metavar="DURATION", help="Only lines newer than this, such as 5m.")] = "0",
    claim: options.Claim = None,
    secret: options.Secret = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Print a run's log, attempt after attempt, also once its pods are gone."""
    from kubectl_nrl.cluster.service_logs import print_service_logs
    from kubectl_nrl.storage.client import RETRY_SECONDS
    from kubectl_nrl.storage.log_reader import LogSelection, print_logs
    from kubectl_nrl.storage.results import open_results

    since_seconds = options.parse_duration(since, "--since")
    kubectl = Kubectl(namespace, context, kubeconfig)
    if service:
        if attempt or role:
            raise typer.BadParameter("--service takes neither --attempt nor --role")
        print_service_logs(kubectl, kubectl.get_run(name), service, follow=follow, tail=tail, seconds=since_seconds)
        return
    selection = LogSelection(attempt, role, None if tail < 0 else tail, since_seconds)
    retry_seconds = RECONNECT_SECONDS if follow else RETRY_SECONDS
    with open_results(kubectl, name, claim=claim, secret=secret, retry_seconds=retry_seconds) as (storage, run):
        print_logs(kubectl, storage, run, selection, follow=follow)
