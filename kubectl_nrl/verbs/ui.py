"""`kubectl nrl ui` serves the web UI."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from nrl_api.errors import UserError


def ui(
    file: Annotated[
        Path | None, typer.Option("--filename", "-f", metavar="FILE", help="Begin the form with this manifest.")
    ] = None,
    runs: Annotated[
        Path, typer.Option(metavar="DIR", help="Where local runs go, and are looked for. It may be a run directory.")
    ] = Path("runs"),
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. With 0, any free one.")] = 0,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Build a run in a form, launch it, and watch it learn, in your browser."""
    if not find_spec("streamlit"):
        raise UserError("ui needs Streamlit; install nrl again with its extra, as nrl[ui]")
    from kubectl_nrl.form import essentials, loading

    form_state = loading.from_file(file) if file else essentials.starter_state(Path.cwd())
    if runs.exists() and not runs.is_dir():
        raise UserError(f"--runs: {runs} is no folder")
    from kubectl_nrl.ui.context import AppContext
    from kubectl_nrl.ui.server import serve

    serve(AppContext(Kubectl(namespace, context, kubeconfig), form_state, runs.absolute()), port)
