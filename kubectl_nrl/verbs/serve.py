"""`kubectl nrl serve` serves a checkpoint with vLLM's OpenAI API."""

import math
import secrets
import socket
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError


def serve(
    name: options.RunOrDirectory,
    vllm_arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENT...]", help="More arguments for vllm serve.")
    ] = None,
    checkpoint: options.Checkpoint = "best",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port here. 0 takes a free one.")] = 0,
    settings: options.Edits = None,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the server running when this command ends.")] = False,
    max_time: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="The server's pods are freed after this: 12h, or 0 for never."),
    ] = None,
    claim: options.Claim = None,
    secret: options.Secret = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Serve a checkpoint with vLLM's OpenAI API, behind a key, at a port of this machine."""
    from kubectl_nrl.launch import serving
    from kubectl_nrl.manifest.loading import single_settings
    from kubectl_nrl.storage.results import find_run, is_on_this_machine

    seconds = serving.DEFAULT_MAX_SECONDS if max_time is None else options.parse_duration(max_time, "--max-time")
    kubectl = Kubectl(namespace, context, kubeconfig)
    run = find_run(kubectl, name, claim=claim, secret=secret)
    if is_on_this_machine(run):
        if settings or keep or max_time:
            raise UserError("a local server runs in this command; leave out --set, --keep and --max-time")
        _serve_here(run, checkpoint, port, vllm_arguments or [])
        return

    if serving.request_of_server(run):
        if settings or vllm_arguments or max_time or checkpoint != "best":
            raise UserError(f"{name} is a server, which this only connects to; name the trained run to start another")
        keep = True
    else:
        max_seconds = math.ceil(seconds) if seconds else None
        overrides = single_settings(settings)
        run = serving.start_server(
            kubectl, run, checkpoint, overrides, max_seconds=max_seconds, vllm_arguments=vllm_arguments or ()
        )
    with serving.connected(kubectl, run, port, keep=keep) as server:
        ending = f"the forwarding; kubectl nrl delete {server.run_name} ends the server" if keep else "the server"
        terminal.note(f"Serving. Ctrl-C ends {ending}.")
        _print_access(server.url, server.api_key, server.model)
        server.forward.wait()


def _serve_here(run: Object, checkpoint: str, port: int, vllm_arguments: list[str]) -> None:
    from kubectl_nrl.cluster.port_forward import LOOPBACK
    from kubectl_nrl.launch import derived_runs, serving
    from kubectl_nrl.local.serving import serve as serve_locally
    from nrl_api.protocol.serving import ServeRequest

    serving.require_language_model(run)
    serving.require_no_own_arguments(vllm_arguments)
    request = ServeRequest(
        run_directory=derived_runs.checkpoints_directory(run, checkpoint),
        checkpoint=checkpoint,
        model_name=run["metadata"]["name"],
        gpus=serving.gpus_to_serve(run["spec"]),
        vllm_arguments=vllm_arguments,
    )
    try:
        with socket.create_server((LOOPBACK, port)) as listener:
            port = listener.getsockname()[1]
    except OSError as error:
        raise UserError(f"--port: cannot listen on port {port}: {error.strerror}; choose another") from None
    api_key = secrets.token_hex(32)
    terminal.note("The server answers once vLLM has started. Ctrl-C ends it.")
    _print_access(f"http://{LOOPBACK}:{port}/v1", api_key, request.model_name)
    serve_locally(request, api_key, port)


def _print_access(url: str, api_key: str, model: str) -> None:
    terminal.say(f"OPENAI_BASE_URL={url}\nOPENAI_API_KEY={api_key}\nOPENAI_MODEL={model}")
