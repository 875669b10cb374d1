"""`kubectl nrl stop` stops a run, with a checkpoint."""

from typing import Annotated

import typer

from kubectl_nrl import options


def stop(
    name: options.Run,
    wait: Annotated[bool, typer.Option(help="Return only once the pods are gone.")] = True,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Save a checkpoint of the last finished step, and free the run's pods."""
    from kubectl_nrl.launch import control

    control.stop(name, wait=wait, namespace=namespace, context=context, kubeconfig=kubeconfig)
