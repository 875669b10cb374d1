"""Names, ports and defaults that several kinds of pod share, and access to the containers of a pod template."""

from collections.abc import Callable

from nrl_api.schema.base import Json

RAY = "ray"  # The container that runs Ray, in any pod.
REPORTER = "reporter"  # The sidecar in the head pod, and the only container of a reader pod.
STORAGE_VOLUME = "nrl-storage"
DASHBOARD_PORT = 8265
REPORTER_PORT = 8790
LONG_POLL_SECONDS = 50  # The longest that the reporter holds a request open. Proxies give up after a minute.
GPU = "nvidia.com/gpu"
NON_ROOT: Json = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
POD_SECURITY = NON_ROOT | {"runAsUser": 1000, "runAsGroup": 1000}
CONTAINER_SECURITY = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
REPORTER_RESOURCES = {"requests": {"cpu": "20m", "memory": "64Mi"}, "limits": {"memory": "512Mi"}}
REQUIRED_AFFINITY = "requiredDuringSchedulingIgnoredDuringExecution"
_CONTAINER_LISTS = ("containers", "initContainers")


def pull_secrets(secrets: list[str]) -> Json:
    """Returns the field of a pod's spec that names those Secrets, if there are any."""
    return {"imagePullSecrets": [{"name": name} for name in secrets]} if secrets else {}


def list_in(parent: Json, field: str) -> list[Json]:
    """Returns the objects in a list of a template. What has another form is left for the API server to refuse."""
    items = parent.get(field)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def object_in(parent: Json, field: str) -> Json:
    """Returns an object of a template, or an empty one if the field is missing or has another form."""
    value = parent.get(field)
    return value if isinstance(value, dict) else {}


def all_containers(template: Json) -> list[Json]:
    return [container for field in _CONTAINER_LISTS for container in list_in(template["spec"], field)]


def container_named(template: Json, name: str) -> Json:
    """Returns that container, or an empty object if the template has none."""
    containers = list_in(object_in(template, "spec"), "containers")
    return next((container for container in containers if container.get("name") == name), {})


def map_containers(template: Json, change: Callable[[Json], Json]) -> Json:
    """Applies `change` to every container and init container."""
    pod = dict(template["spec"])
    for field in _CONTAINER_LISTS:
        if isinstance(pod.get(field), list):
            pod[field] = [change(container) if isinstance(container, dict) else container for container in pod[field]]
    return template | {"spec": pod}
