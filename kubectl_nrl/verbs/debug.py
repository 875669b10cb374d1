"""`kubectl nrl debug` attaches a debugger to a paused process."""

from pathlib import Path
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError

_IDE_PORT = 5678


def debug(
    name: options.Run,
    process: Annotated[
        str | None,
        typer.Option(help="Which one, if several are paused: a name such as rank1, a process id, or its pod's IP."),
    ] = None,
    wait: Annotated[bool, typer.Option(help="If nothing is paused yet, wait until something is.")] = True,
    ide: Annotated[bool, typer.Option("--ide", help="Forward debugpy, and print VS Code's configuration.")] = False,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help=f"With --ide, the port here: {_IDE_PORT}, or 0 for a free one.")
    ] = None,
    project: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="With --ide, the manifest's folder, if it is not this one."),
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Attach pdb or an IDE to a paused process of a run that was launched with --debug."""
    from kubectl_nrl.debug.attach import attach, serve_ide

    if not ide and (port is not None or project):
        raise UserError("--port and --project need --ide")
    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.get_run(name)
    if run["spec"].get("entrypoint"):
        raise UserError(f"{name} runs spec.entrypoint, and only our trainer can pause; see kubectl nrl exec --help")
    if not run["spec"].get("debug"):
        raise UserError(f"{name} never pauses, since it has no spec.debug; launch it with --debug")
    pod, last_message = attach(kubectl, run, process, "ide" if ide else "pdb", wait)
    if ide:
        local_port = _IDE_PORT if port is None else port
        serve_ide(kubectl, run, pod, last_message["port"], local_port, project or Path.cwd())
    else:
        terminal.note("The process stays paused" if last_message["end"] == "left" else "The process goes on")
