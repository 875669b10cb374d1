"""`kubectl nrl checkpoint` has a running run save a checkpoint."""

from typing import Annotated

import typer

from kubectl_nrl import options


def checkpoint(
    name: options.Run,
    wait: Annotated[bool, typer.Option(help="Return only once it is saved.")] = True,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Save a checkpoint of the last finished step, while the run goes on."""
    from kubectl_nrl.launch import control

    control.checkpoint(name, wait=wait, namespace=namespace, context=context, kubeconfig=kubeconfig)
