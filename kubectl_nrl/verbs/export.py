"""`kubectl nrl export` writes a checkpoint as a model, or pushes it to the hub, from within the cluster."""

from typing import Annotated, Literal

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError


def export(
    name: options.RunOrDirectory,
    checkpoint: options.Checkpoint = "best",
    destination: Annotated[
        str | None,
        typer.Option("--to", metavar="PATH|URI", help="The new model folder. Unset: under models/ in the storage."),
    ] = None,
    repository: Annotated[
        str | None, typer.Option("--hub", metavar="ORG/NAME", help="Push to this repository of the hub instead.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="The repository is to be public.")] = False,
    token_secret: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Secret whose key HF_TOKEN may write. Unset: the run's token.")
    ] = None,
    dtype: Annotated[
        Literal["bfloat16", "float32"] | None, typer.Option(help="The precision. Unset: that of the run's own export.")
    ] = None,
    settings: options.Edits = None,
    claim: options.Claim = None,
    secret: options.Secret = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Write a checkpoint as a Hugging Face model, to the storage or the hub. No weights pass through this machine."""
    from kubectl_nrl.launch import serving
    from kubectl_nrl.manifest.loading import single_settings
    from kubectl_nrl.storage.results import find_run, is_on_this_machine

    kubectl = Kubectl(namespace, context, kubeconfig)
    run = find_run(kubectl, name, claim=claim, secret=secret)
    request = serving.export_request(
        run, checkpoint, destination=destination, repository=repository, public=public, dtype=dtype
    )
    if not is_on_this_machine(run):
        terminal.say(serving.export(kubectl, run, request, single_settings(settings), token_secret))
        return
    from kubectl_nrl.local.serving import export as export_locally

    if settings or token_secret:
        raise UserError(
            "a local export makes no pod, and takes this shell's HF_TOKEN; leave out --set and --token-secret"
        )
    terminal.say(export_locally(request))
