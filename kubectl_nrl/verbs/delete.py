"""`kubectl nrl delete` deletes a run."""

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, storage_of
from kubectl_nrl.output import resources, terminal
from nrl_api.names import RESOURCE


def delete(
    name: options.Run,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Delete a run. Its pods save the last finished step as they go, and its run directory stays."""
    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.get_run(name)
    kubectl("delete", RESOURCE, name)
    terminal.say(f"{resources.reference(run)} deleted")
    if directory := run.get("status", {}).get("runDirectory"):
        claim = storage_of(run).get("claimName")
        terminal.say(f"Its files stay in {directory}" + (f", on the claim {claim}" if claim else ""))
