"""Bounds the size of all of a run's pods together. The operator and KubeRay hold them in memory, for all tenants."""

import json
from collections.abc import Mapping, Sequence

from nrl_api.schema.base import Json
from nrl_api.spec.pods import EnvFrom, EnvVar, Mount, Workers
from nrl_api.spec.services import Service

MAX_BYTES = 32 * 2**20


def size_errors(
    worker_groups: Mapping[str, Workers],
    services: Sequence[Service],
    env: Sequence[EnvVar],
    volumes: Sequence[EnvFrom | Mount],
) -> list[str]:
    """Returns an error if a spec adds more than `MAX_BYTES` to its pods. It names the group of pods with the most."""
    shared = _json_bytes([variable.for_container() for variable in env]) + _json_bytes(
        [item.document() for item in volumes]
    )
    # KubeRay copies a worker's variables and mounts into its init container, so they count twice.
    groups = {
        f"cluster.{role}": (workers.replicas, 2 * (shared + _json_bytes(workers.document())))
        for role, workers in worker_groups.items()
    }
    for index, service in enumerate(services):
        groups[f"services[{index}]"] = (service.replicas, _json_bytes(service.document()))
    totals = {field: replicas * size for field, (replicas, size) in groups.items()}
    if sum(totals.values()) <= MAX_BYTES:
        return []
    largest = max(totals, key=totals.__getitem__)
    replicas, size = groups[largest]
    return [
        f"spec.{largest}.replicas: {replicas} pods × {size} bytes of env, mounts and podTemplate bring the run's pods "
        f"to {sum(totals.values())} bytes, and they may have {MAX_BYTES}; move long values to a ConfigMap or a file"
    ]


def _json_bytes(document: Json | list[Json]) -> int:
    return len(json.dumps(document))
