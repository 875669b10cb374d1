"""Shows one container the run's Secrets, so that it knows what to blank out of logs and messages."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from nrl_api.redaction import masking
from nrl_api.redaction.secret_names import SECRET_NAME
from nrl_api.schema.base import Json
from nrl_operator.manifests.containers import all_containers, container_named, list_in, map_containers, object_in
from nrl_operator.manifests.merge import merge

# Other drivers mount whole buckets and file systems.
_SECRETS_DRIVER = re.compile(r"secret|vault|hashicorp|cert-manager|sharedresource")


def with_masks(template: Json, container_name: str, workers: Sequence[Json] = ()) -> Json:
    """Gives that container of `template` every Secret of its own pod and of the `workers`' templates."""
    container = container_named(template, container_name)
    if not container:
        return template
    run_containers = [peer for pod in (template, *workers) for peer in all_containers(pod)]
    variables = _distinct(value for peer in run_containers for value in _secret_variables(peer))
    sources = _distinct(source for peer in run_containers for source in _secret_sources(peer))
    # A CSI driver logs in as the pod's service account. Under another one it would keep this pod from starting.
    account = template["spec"].get("serviceAccountName")
    volumes = _distinct(
        volume
        for pod in (template, *workers)
        for volume in _secret_volumes(pod)
        if "csi" not in volume or pod["spec"].get("serviceAccountName") == account
    )
    named_volumes = [{"name": f"nrl-mask-{index}"} | volume for index, volume in enumerate(volumes)]
    additions = {
        "env": [{"name": f"{masking.PREFIX}{index}"} | value for index, value in enumerate(variables)],
        "envFrom": [{"prefix": f"{masking.PREFIX}{index}_"} | source for index, source in enumerate(sources)],
        "volumeMounts": [
            {"name": volume["name"], "mountPath": f"{masking.FOLDER}/{index}", "readOnly": True}
            for index, volume in enumerate(named_volumes)
        ],
    }
    lists = {field: [*list_in(container, field), *items] for field, items in additions.items() if items}
    pod = {"containers": [{"name": container_name} | lists], "volumes": named_volumes}
    return merge(template, {"spec": pod})


def with_termination_messages(template: Json) -> Json:
    """Makes the end of a failed container's log its termination message, which the run's status shows.

    A container that gets Secrets is left as it is, since the operator could not blank their values out.
    """
    volumes = list_in(template["spec"], "volumes")
    secret_volumes = [volume.get("name") for volume in volumes if any(_secret_volumes({"spec": {"volumes": [volume]}}))]

    def with_policy(container: Json) -> Json:
        mounts_a_secret = any(mount.get("name") in secret_volumes for mount in list_in(container, "volumeMounts"))
        if mounts_a_secret or any(_secret_variables(container)) or _secret_sources(container):
            return container
        return {"terminationMessagePolicy": "FallbackToLogsOnError"} | container

    return map_containers(template, with_policy)


def _secret_variables(container: Json) -> Iterator[Json]:
    """Yields the value or the source of each variable that holds a secret."""
    for variable in list_in(container, "env"):
        if "secretKeyRef" in object_in(variable, "valueFrom"):
            yield {"valueFrom": variable["valueFrom"]}
        elif "value" in variable and SECRET_NAME.search(str(variable.get("name"))):
            yield {"value": variable["value"]}


def _secret_sources(container: Json) -> list[Json]:
    return [{"secretRef": source["secretRef"]} for source in list_in(container, "envFrom") if "secretRef" in source]


def _secret_volumes(template: Json) -> Iterator[Json]:
    """Yields the source of each volume that holds secrets, without the ConfigMaps that a projected one also has."""
    for volume in list_in(template["spec"], "volumes"):
        projected = [source for source in list_in(object_in(volume, "projected"), "sources") if "secret" in source]
        if "secret" in volume:
            yield {"secret": _readable(object_in(volume, "secret"))}
        elif projected:
            yield {"projected": {"sources": projected}}
        elif _SECRETS_DRIVER.search(str(object_in(volume, "csi").get("driver"))):
            yield {"csi": volume["csi"]}


def _readable(secret: Json) -> Json:
    """Drops the file mode, since the container that masks may run as another user."""
    return {field: value for field, value in secret.items() if field != "defaultMode"}


def _distinct(documents: Iterable[Json]) -> list[Json]:
    return list({json.dumps(document, sort_keys=True): document for document in documents}.values())
