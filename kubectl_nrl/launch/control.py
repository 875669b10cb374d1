"""Stops runs on the cluster, or has one save a checkpoint. The verbs, the client and the web UI share these.

`kubectl_flags` are the fields of `Kubectl`: the namespace, the context and the kubeconfig.
"""

import secrets

from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.output import terminal
from kubectl_nrl.output.resources import reference
from nrl_api.errors import UserError
from nrl_api.names import ENDED_PHASES, INACTIVE_PHASES, RESOURCE, SAVE_ANNOTATION


def stop(name: str, *, wait: bool, **kubectl_flags: str | None) -> None:
    """Stops one run. With `wait`, follows it until its pods are gone."""
    kubectl = Kubectl(**kubectl_flags)
    stop_all(kubectl, [kubectl.get_run(name)], wait=wait)


def stop_all(kubectl: Kubectl, runs: list[Object], *, wait: bool) -> None:
    """Asks all runs to stop, before it waits for any. Those without pods go first, or a sweep would start them."""
    # These are slow to import, and `checkpoint` does without them.
    from kubectl_nrl.launch.follow import follow
    from nrl_api.status import Phase

    stopping = []
    for run in without_pods_first(runs):
        if suspended := request_stop(kubectl, run):
            stopping.append(suspended)
            terminal.say(f"{reference(run)} asked to stop")
        else:
            terminal.say(f"{reference(run)} has ended already, and now frees the pods that it kept")
    for run in stopping if wait else ():
        follow(kubectl, run, Phase.SUSPENDED)


def request_stop(kubectl: Kubectl, run: Object) -> Object | None:
    """Suspends the run, and returns it. If it has ended already and has kept its pods, frees those instead."""
    name = run["metadata"]["name"]
    if not can_stop(run):
        raise UserError(f"{name} has ended already ({run['status']['phase']}), so there is nothing to stop")
    if _keeps_pods(run):
        kubectl("patch", RESOURCE, name, "--type=merge", '--patch={"spec": {"keepClusterSeconds": null}}')
        return None
    return kubectl.set_suspend(run, True)


def can_stop(run: Object) -> bool:
    return run.get("status", {}).get("phase") not in ENDED_PHASES or _keeps_pods(run)


def without_pods_first(runs: list[Object]) -> list[Object]:
    return sorted(runs, key=lambda run: run.get("status", {}).get("phase") != "Queued")


def select_runs(kubectl: Kubectl, name: str | None, selector: str | None) -> list[Object]:
    """Returns the named run, or those that the selector matches, of which there must be one."""
    if name:
        return [kubectl.get_run(name)]
    runs: list[Object] = kubectl.json("get", RESOURCE, f"--selector={selector}")["items"]
    if not runs:
        raise UserError(f"no run in this namespace matches {selector}; see kubectl get rlruns --show-labels")
    return runs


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


def _keeps_pods(run: Object) -> bool:
    status = run.get("status", {})
    return status.get("phase") in ENDED_PHASES and "keptCluster" in status and "keepClusterSeconds" in run["spec"]
