from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kubectl_nrl import options, terminal
from kubectl_nrl.kubectl import Kubectl
from nrl_api.errors import UserError

if TYPE_CHECKING:
    from kubectl_nrl.manifest import Manifest


def launch(
    file: options.File,
    settings: options.Settings = None,
    name: options.Name = None,
    follow: Annotated[bool, typer.Option("--follow", help="Show progress, and exit with the run's outcome.")] = False,
    local: Annotated[bool, typer.Option("--local", help="Train on this machine, with no cluster.")] = False,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            help="With --local, the run directory; the same command again resumes it. Else json, yaml or name.",
        ),
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Start a run, on the cluster or on this machine."""
    from kubectl_nrl.manifest import load

    kubectl = Kubectl(namespace, context, kubeconfig)
    if local and not output:
        raise UserError("--local needs --output DIR, the run directory")
    if local and kubectl != Kubectl():
        raise UserError("--local uses no cluster; leave out -n, --context and --kubeconfig")
    if not local and output and output not in list(options.Format):
        raise UserError("--output takes json, yaml or name; a run directory needs --local")
    manifest = load(file, settings, name)
    if local and output:
        from kubectl_nrl import local as here

        here.launch(manifest, Path(output))
    else:
        _on_cluster(kubectl, manifest, options.Format(output) if output else None, follow)


def _on_cluster(kubectl: Kubectl, manifest: "Manifest", form: options.Format | None, following: bool) -> None:
    from kubectl_nrl.follow import follow
    from kubectl_nrl.submit import submit
    from nrl_api.status import Phase

    created = submit(kubectl, manifest)
    if form:
        options.show(created, form)
    else:
        terminal.say(f"{options.reference(created)} created")
    if following:
        follow(replace(kubectl, namespace=created["metadata"]["namespace"]), created, Phase.SUCCEEDED)
