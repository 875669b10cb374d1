from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.names import RESOURCE


def stop(
    name: options.Run,
    wait: Annotated[bool, typer.Option(help="Return only once the pods are gone.")] = True,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Save a checkpoint of the last finished step, and free the run's pods."""
    from kubectl_nrl.launch.follow import follow
    from nrl_api.status import Phase

    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.run(name)
    if "keptCluster" in run.get("status", {}) and run["spec"].get("keepClusterSeconds"):
        kubectl("patch", RESOURCE, name, "--type=merge", '--patch={"spec": {"keepClusterSeconds": null}}')
        terminal.say(f"{options.reference(run)} has ended already, and now frees the pods that it kept")
        return
    if (phase := run.get("status", {}).get("phase")) in (Phase.SUCCEEDED, Phase.FAILED):
        raise UserError(f"{name} has ended already ({phase}), so there is nothing to stop")
    run = kubectl.set_suspend(run, True)
    terminal.say(f"{options.reference(run)} asked to stop")
    if wait:
        follow(kubectl, run, Phase.SUSPENDED)
