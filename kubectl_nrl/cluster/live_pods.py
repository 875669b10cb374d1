"""Finds the running pods of a run, and builds the commands that `kubectl exec` runs in them."""

from kubectl_nrl.cluster.kubectl import Kubectl, Object, pods_selector
from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.spec.episodes import WORKFLOW_FIELDS
from nrl_operator.manifests.containers import RAY
from nrl_operator.manifests.jobs import PRESTOP_LOCK_FOLDER
from nrl_operator.policy.pod_state import PodState

_WHERE_A_ROLE_WITHOUT_PODS_RUNS = {
    "rollout": "its engines are in the trainer pods",
    "rewards": "its rewards run in the head pod",
    "auxiliary": "its auxiliary models, if it has any, are in a trainer pod",
}


def live_pods(kubectl: Kubectl, run: Object, role: str | None = None) -> list[PodState]:
    """Returns the pods whose Ray container runs, ordered by role with the head first, and then by name.

    It is an error if there is none.
    """
    roles = [role] if role else names.ROLES
    all_pods = kubectl.json("get", "pods", pods_selector(run))["items"]
    pods = [PodState.of(pod) for pod in all_pods if _is_ray_running(pod)]
    pods = [pod for pod in pods if pod.role in roles and not pod.ended]
    if not pods:
        raise UserError(_explain_no_pods(run, role))
    return sorted(pods, key=lambda pod: (names.ROLES.index(pod.role), pod.name))


def exec_arguments(pod: PodState, *command: str, flags: tuple[str, ...] = ()) -> list[str]:
    """Returns kubectl's arguments for a command in the pod's Ray container."""
    return ["exec", *flags, pod.name, f"--container={RAY}", "--", *command]


def python_command(module: str, *arguments: str) -> list[str]:
    """Returns the command that runs one of `nrl_pod`'s modules in a pod."""
    # -P keeps the files in the working folder from hiding a library.
    return ["python", "-P", "-m", module, PRESTOP_LOCK_FOLDER, *arguments]


def _is_ray_running(pod: Object) -> bool:
    # The container need not be ready: that it is not may be the very reason to look inside.
    containers = pod.get("status", {}).get("containerStatuses", ())
    return any(container["name"] == RAY and "running" in container.get("state", {}) for container in containers)


def _explain_no_pods(run: Object, role: str | None) -> str:
    name = run["metadata"]["name"]
    if role in _WHERE_A_ROLE_WITHOUT_PODS_RUNS and not run["spec"].get("cluster", {}).get(role):
        reason = _WHERE_A_ROLE_WITHOUT_PODS_RUNS[role]
    elif role == "episodes" and not _plays_episodes(run["spec"]):
        reason = "it has no workflow and no environment"
    else:
        phase = run.get("status", {}).get("phase", "Pending")
        reason = f"it is {phase}; see kubectl nrl status {name}"
    kind_of_pod = f"{role} pod" if role else "pod"
    return f"{name} has no running {kind_of_pod}: {reason}"


def _plays_episodes(spec: Object) -> bool:
    data = spec.get("data", {})
    owners = [spec, *data.get("mixture", ()), *data.get("eval", ())]
    return any(field in owner for owner in owners for field in WORKFLOW_FIELDS)
