"""Stops a run on the cluster, resumes it, or has it save a checkpoint. The verbs and the web UI share these.

`kubectl_flags` are the fields of `Kubectl`: the namespace, the context and the kubeconfig.
"""

import secrets

from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.output import terminal
from kubectl_nrl.output.resources import reference
from nrl_api.errors import UserError
from nrl_api.names import ENDED_PHASES, INACTIVE_PHASES, RESOURCE, SAVE_ANNOTATION


def stop(name: str, *, wait: bool, **kubectl_flags: str | None) -> None:
    """Suspends the run. If it has ended already and has kept its pods, frees those."""
    # These are slow to import, and `checkpoint` does without them.
    from kubectl_nrl.launch.follow import follow
    from nrl_api.status import Phase

    kubectl = Kubectl(**kubectl_flags)
    run = kubectl.get_run(name)
    status = run.get("status", {})
    if "keptCluster" in status and run["spec"].get("keepClusterSeconds"):
        kubectl("patch", RESOURCE, name, "--type=merge", '--patch={"spec": {"keepClusterSeconds": null}}')
        terminal.say(f"{reference(run)} has ended already, and now frees the pods that it kept")
        return
    if status.get("phase") in ENDED_PHASES:
        raise UserError(f"{name} has ended already ({status['phase']}), so there is nothing to stop")
    run = kubectl.set_suspend(run, True)
    terminal.say(f"{reference(run)} asked to stop")
    if wait:
        follow(kubectl, run, Phase.SUSPENDED)


def resume(name: str, *, wait: bool = False, **kubectl_flags: str | None) -> None:
    """Resumes a suspended run. With `wait`, follows it to its end."""
    from kubectl_nrl.launch.follow import follow
    from nrl_api.status import Phase

    kubectl = Kubectl(**kubectl_flags)
    run = kubectl.get_run(name)
    phase = run.get("status", {}).get("phase")
    if phase in ENDED_PHASES:
        raise UserError(f"{name} has ended ({phase}), and only a stopped run can resume; {_relaunch_hint(run)}")
    if run["spec"].get("suspend") or phase == Phase.SUSPENDED:
        if not run["spec"].get("suspend"):
            kubectl.set_suspend(run, True)  # Its last resume failed, and the operator tries again only on a change.
        run = kubectl.set_suspend(run, False)
        terminal.say(f"{reference(run)} resumed")
    else:
        terminal.say(f"{reference(run)} is not stopped")
    if wait:
        follow(kubectl, run, Phase.SUCCEEDED)


def checkpoint(name: str, *, wait: bool, **kubectl_flags: str | None) -> None:
    """Requests a checkpoint by annotating the run. The response comes in `status.saveAnswer`."""
    kubectl = Kubectl(**kubectl_flags)
    run = kubectl.get_run(name)
    if "entrypoint" in run["spec"]:
        raise UserError(f"{name} runs an entrypoint, which saves when it chooses to")
    mode = run["spec"].get("mode")
    if mode in ("evaluate", "generate"):
        raise UserError(f"{name} is in the mode {mode}, which changes no weights")
    phase = run.get("status", {}).get("phase", "Pending")
    if phase != "Running":
        raise UserError(f"{name} is {phase}, and only a Running run has anything new to save")
    request_id = secrets.token_hex(8)
    kubectl("annotate", "--overwrite", RESOURCE, name, f"{SAVE_ANNOTATION}={request_id}")
    terminal.say(f"{reference(run)} asked for a checkpoint")
    if wait:
        _wait_until_saved(kubectl, name, request_id)


def _wait_until_saved(kubectl: Kubectl, name: str, request_id: str) -> None:
    for run in kubectl.watch(kubectl.get_run(name)):
        status = run["status"]
        # A later request takes this one's place, and its checkpoint is no older.
        newest_request_id = run["metadata"].get("annotations", {}).get(SAVE_ANNOTATION)
        response = status.get("saveAnswer")
        if response and response["request"] in (request_id, newest_request_id):
            if "error" in response:
                raise UserError(f"{name} could not save: {response['error']}")
            step = response["step"]
            terminal.say(f"Saved step {step} in {status['runDirectory']}/checkpoints/step-{step}")
            return
        if status["phase"] in INACTIVE_PHASES:
            raise UserError(f"{name} is {status['phase']} now; see its checkpoints with kubectl nrl status {name}")


def _relaunch_hint(run: Object) -> str:
    if run["status"].get("checkpoints") and "entrypoint" not in run["spec"]:
        return f"launch a new one with --from {run['metadata']['name']}"
    return "launch a new one"
