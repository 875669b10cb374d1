import codecs
import time
from typing import Annotated

import typer

from kubectl_nrl import options, terminal
from kubectl_nrl.kubectl import PATIENCE_SECONDS, Kubectl, KubectlError, phase
from nrl_api.errors import UserError


def logs(
    name: options.Run,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends or is stopped.")] = False,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Print a run's whole log, attempt after attempt, also once its pods are gone."""
    from kubectl_nrl.storage import Storage
    from nrl_api.run_directory import log_path
    from nrl_api.status import Status

    kubectl = Kubectl(namespace, context, kubeconfig)
    # Reading by position means that a lost connection can neither drop nor repeat a line.
    attempt, offset, last_read = 1, 0, time.monotonic()
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with Storage(kubectl) as storage:
        for run in kubectl.watch(kubectl.run(name)):
            status = Status.model_validate(run.get("status", {}))
            last_look = not follow or phase(run) in ("Succeeded", "Failed", "Suspended")
            directory = status.run_directory or ""
            newest = status.logs.path if status.logs else None
            started = [
                each.number for each in status.attempts if each.head or log_path(directory, each.number) == newest
            ]
            if not started and last_look:
                raise UserError(
                    f"{name} has no log, since its trainer has not started: {status.message or 'no status'}"
                )
            try:
                while started and status.run_directory:
                    data = storage.read(run, log_path(directory, attempt), offset)
                    offset += len(data)
                    terminal.say(decoder.decode(data), end="")
                    if not data and attempt < started[-1]:
                        attempt, offset = attempt + 1, 0
                    elif len(data) < storage.CHUNK and attempt >= started[-1]:
                        break
            except KubectlError as error:
                # The head may have gone between two looks, and then a pod of our own takes over.
                if "forbidden" in str(error).lower() or time.monotonic() - last_read > (
                    PATIENCE_SECONDS if follow else 20
                ):
                    raise
                continue
            if last_look:
                return
            last_read = time.monotonic()
