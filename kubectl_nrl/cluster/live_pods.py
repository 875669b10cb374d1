"""The pods of a run that a command can enter."""

from kubectl_nrl.cluster.kubectl import Kubectl, Object, pods_selector
from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.spec.pods import CONTROL_PATH
from nrl_operator.manifests.containers import RAY
from nrl_operator.policy.pod_state import PodState

DOOR = f"{CONTROL_PATH}/door"
_WITHOUT_PODS = {
    "rollout": "its engines are in the trainer pods",
    "rewards": "its rewards run in the head pod",
    "auxiliary": "its auxiliary models, if it has any, are in a trainer pod",
}


def live_pods(kubectl: Kubectl, run: Object, role: str | None = None) -> list[PodState]:
    """At least one. The head comes first, and a role's pods are in the order of their names."""
    status = run.get("status", {})
    name = run["metadata"]["name"]
    listed = kubectl.json("get", "pods", pods_selector(run))["items"]
    pods = [PodState.of(pod) for pod in listed if _ray_runs(pod)]
    pods = [pod for pod in pods if pod.role in ([role] if role else names.ROLES) and not pod.ended]
    if not pods:
        state = f"it is {status.get('phase', 'Pending')}; see kubectl nrl status {name}"
        if role in _WITHOUT_PODS and not run["spec"].get("cluster", {}).get(role):
            state = _WITHOUT_PODS[role]
        raise UserError(f"{name} has no running {f'{role} ' if role else ''}pod: {state}")
    return sorted(pods, key=lambda pod: (names.ROLES.index(pod.role), pod.name))


def inside(pod: PodState, *command: str, flags: tuple[str, ...] = ()) -> list[str]:
    """kubectl's arguments for a command in the pod's Ray container."""
    return ["exec", *flags, pod.name, f"--container={RAY}", "--", *command]


def python(module: str, *arguments: str) -> list[str]:
    """-P keeps the files in the working folder from hiding a library."""
    return ["python", "-P", "-m", module, DOOR, *arguments]


def _ray_runs(pod: Object) -> bool:
    """It need not be ready, which may be the very reason to look inside."""
    containers = pod.get("status", {}).get("containerStatuses", ())
    return any(each["name"] == RAY and "running" in each.get("state", {}) for each in containers)
