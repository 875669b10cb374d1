"""Hides a node's GPUs from the containers that did not ask for any.

CUDA images set NVIDIA_VISIBLE_DEVICES=all, and only the device plugin narrows that. So where NVIDIA's is the default
runtime, a container without a request would see the GPUs of other tenants. DRA passes devices by CDI, which does not
read this variable.
"""

import re

from nrl_api.schema.base import Json
from nrl_operator.manifests.containers import list_in, map_containers, object_in
from nrl_operator.manifests.merge import merge

_NO_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
_GPU_RESOURCE = re.compile(r"^nvidia\.com/|gpu")  # Also MIG slices and shared GPUs, which a template may ask for.


def hidden_unless_requested(template: Json) -> Json:
    """Returns the template, in which only the containers that request GPUs see any."""
    return map_containers(template, _hide)


def has_none(container: Json) -> bool:
    """Whether a container is sure to have no GPU. A DRA claim may or may not be one."""
    return _NO_GPUS in list_in(container, "env") and not object_in(container, "resources").get("claims")


def _hide(container: Json) -> Json:
    limits = object_in(object_in(container, "resources"), "limits")
    requests_gpus = any(_GPU_RESOURCE.search(name) and str(amount) != "0" for name, amount in limits.items())
    if requests_gpus:
        return container
    # The template's own variables come last, so that a value which it gives wins.
    return container | merge({"env": [_NO_GPUS]}, {"env": container.get("env") or []})
