from kubectl_nrl import options, terminal
from kubectl_nrl.kubectl import Kubectl
from nrl_api.names import RESOURCE


def delete(
    name: options.Run,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Delete a run and its pods at once, without a checkpoint. Its run directory stays."""
    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.run(name)
    kubectl("delete", RESOURCE, name)
    terminal.say(f"{options.reference(run)} deleted")
    if directory := run.get("status", {}).get("runDirectory"):
        terminal.say(f"Its files stay in {directory}, on the claim {run['spec']['storage']['claimName']}")
