"""`kubectl nrl delete` deletes runs."""

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, storage_of
from kubectl_nrl.output import resources, terminal
from nrl_api.names import PRUNED_ANNOTATION, RESOURCE


def delete(
    name: options.OptionalRun = None,
    selector: options.Selector = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Delete a run, or those that -l selects. Its pods save the last finished step, and its run directory stays."""
    from kubectl_nrl.launch import control

    options.require_name_or_selector(name, selector)
    kubectl = Kubectl(namespace, context, kubeconfig)
    for run in control.without_pods_first(control.select_runs(kubectl, name, selector)):
        kubectl("delete", RESOURCE, run["metadata"]["name"], "--ignore-not-found")
        terminal.say(f"{resources.reference(run)} deleted")
        directory = run.get("status", {}).get("runDirectory")
        if directory and PRUNED_ANNOTATION not in run["metadata"].get("annotations", {}):
            claim = storage_of(run).get("claimName")
            terminal.say(f"Its files stay in {directory}" + (f", on the claim {claim}" if claim else ""))
