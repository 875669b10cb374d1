"""`kubectl nrl resume` resumes a stopped run."""

from typing import Annotated

import typer

from kubectl_nrl import options


def resume(
    name: options.Run,
    following: Annotated[bool, typer.Option("--follow", help="Show progress, and exit with the outcome.")] = False,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Continue a stopped run from its newest checkpoint."""
    from kubectl_nrl.launch import control

    control.resume(name, wait=following, namespace=namespace, context=context, kubeconfig=kubeconfig)
