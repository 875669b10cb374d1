from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError


def resume(
    name: options.Run,
    following: Annotated[bool, typer.Option("--follow", help="Show progress, and exit with the outcome.")] = False,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Continue a stopped run from its newest checkpoint."""
    from kubectl_nrl.launch.follow import follow
    from nrl_api.status import Phase

    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.run(name)
    if (phase := run.get("status", {}).get("phase")) in (Phase.SUCCEEDED, Phase.FAILED):
        raise UserError(f"{name} has ended ({phase}), and only a stopped run can resume; {_way_on(run)}")
    if run["spec"].get("suspend") or phase == Phase.SUSPENDED:
        if not run["spec"].get("suspend"):
            kubectl.set_suspend(run, True)  # Its last resume failed, and the operator tries again only on a change.
        run = kubectl.set_suspend(run, False)
        terminal.say(f"{options.reference(run)} resumed")
    else:
        terminal.say(f"{options.reference(run)} is not stopped")
    if following:
        follow(kubectl, run, Phase.SUCCEEDED)


def _way_on(run: Object) -> str:
    resumable = run["status"].get("checkpoints") and "entrypoint" not in run["spec"]
    return "launch a new one" + (f" with --from {run['metadata']['name']}" if resumable else "")
