"""`kubectl nrl stop` stops runs, each with a checkpoint."""

from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal


def stop(
    name: options.OptionalRun = None,
    selector: options.Selector = None,
    wait: Annotated[bool, typer.Option(help="Return only once the pods are gone.")] = True,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Save a checkpoint of the last finished step, and free the pods, of one run or of those that -l selects."""
    from kubectl_nrl.launch import control

    options.require_name_or_selector(name, selector)
    kubectl = Kubectl(namespace, context, kubeconfig)
    runs = control.select_runs(kubectl, name, selector)
    if selector:
        runs = list(filter(control.can_stop, runs))
    if not runs:
        terminal.note("All of these runs have ended already.")
    control.stop_all(kubectl, runs, wait=wait)
