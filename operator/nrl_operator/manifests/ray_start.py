"""How Ray is started in a pod. KubeRay pastes these parameters into a Bash command as they are."""

import json
import shlex

from nrl_api.schema.base import Json
from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.pods import Workers
from nrl_operator.manifests import gpus, network
from nrl_operator.manifests.containers import RAY, container_named
from nrl_operator.manifests.merge import merge

# Ray has no flag that leaves out its Client server, and a head ends when that server does. Jobs have no use for it.
# As in Ray's own command, the working folder is not searched for modules.
_RAY_WITHOUT_CLIENT_SERVER = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from ray._private.node import Node; Node.start_ray_client_server = lambda self: None; "
    "from ray.scripts.scripts import main; main()"
)


def without_client_server(head: Json) -> Json:
    """Defines `ray` as a Bash function. KubeRay runs a container's `args` before its own command, in the same shell."""
    if {"command", "args"} & container_named(head, RAY).keys():
        return head  # A template that has its own decides how Ray starts.
    function = f'ray() {{ exec python -c {shlex.quote(_RAY_WITHOUT_CLIENT_SERVER)} "$@"; }}'
    return merge(head, {"spec": {"containers": [{"name": RAY, "args": [function]}]}})


def head_parameters(memory_request: str, *, ipv6: bool) -> dict[str, str]:
    """Returns the head's `rayStartParams`. The head offers Ray no CPU and no GPU."""
    parameters = _common_parameters(memory_request, ipv6=ipv6) | {"num-cpus": "0", "num-gpus": "0"}
    if ipv6:
        parameters["dashboard-host"] = "::"  # KubeRay's default is 0.0.0.0.
    return parameters


def worker_parameters(template: Json, memory_request: str, resources: dict[str, int], *, ipv6: bool) -> dict[str, str]:
    """Returns a worker group's `rayStartParams`. `resources` are the custom Ray resources that each pod offers."""
    parameters = _common_parameters(memory_request, ipv6=ipv6) | {"resources": shlex.quote(json.dumps(resources))}
    if gpus.has_none(container_named(template, RAY)):
        parameters["num-gpus"] = "0"
    return parameters


def nemo_rl_parameters(workers: Workers) -> dict[str, str]:
    """Offers Ray two CPUs for each GPU, since NeMo-RL reserves so many and would wait for them in vain."""
    return {"num-cpus": str(2 * workers.gpus)} if workers.cores < 2 * workers.gpus else {}


def _common_parameters(memory_request: str, *, ipv6: bool) -> dict[str, str]:
    # Ray would size its store by the node. KubeRay sizes /dev/shm by the pod, and a larger store would go to disk.
    store_bytes = min(8 * 2**30, max(2**27, in_bytes(memory_request) * 2 // 5))
    parameters = {"object-store-memory": str(store_bytes)}
    if ipv6:
        parameters["node-ip-address"] = f"${network.POD_IP_VARIABLE}"
    return parameters
