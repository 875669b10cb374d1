import secrets
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.names import RESOURCE, RESTING_PHASES, SAVE_ANNOTATION


def checkpoint(
    name: options.Run,
    wait: Annotated[bool, typer.Option(help="Return only once it is saved.")] = True,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Save a checkpoint of the last finished step, while the run goes on."""
    kubectl = Kubectl(namespace, context, kubeconfig)
    request = secrets.token_hex(8)
    run = kubectl.run(name)
    if "entrypoint" in run["spec"]:
        raise UserError(f"{name} runs an entrypoint, which saves when it chooses to")
    if (mode := run["spec"].get("mode")) in ("evaluate", "generate"):
        raise UserError(f"{name} is in the mode {mode}, which changes no weights")
    if (phase := run.get("status", {}).get("phase", "Pending")) != "Running":
        raise UserError(f"{name} is {phase}, and only a Running run has anything new to save")
    kubectl("annotate", "--overwrite", RESOURCE, name, f"{SAVE_ANNOTATION}={request}")
    terminal.say(f"{options.reference(run)} asked for a checkpoint")
    for current in kubectl.watch(kubectl.run(name)) if wait else ():
        status = current["status"]
        # A later request takes this one's place, and its checkpoint is no older.
        newest = current["metadata"].get("annotations", {}).get(SAVE_ANNOTATION)
        if (answer := status.get("saveAnswer")) and answer["request"] in (request, newest):
            if "error" in answer:
                raise UserError(f"{name} could not save: {answer['error']}")
            terminal.say(f"Saved step {answer['step']} in {status['runDirectory']}/checkpoints/step-{answer['step']}")
            return
        if status["phase"] in RESTING_PHASES:
            raise UserError(f"{name} is {status['phase']} now; see its checkpoints with kubectl nrl status {name}")
