"""The pods of a run's pool of sandboxes. They belong to the run's RayCluster, and so go whenever that does.

An init container copies the sandbox agent out of the operator's image, and the sandbox's own python3 runs it.
"""

import math

from nrl_api import names
from nrl_api.protocol.sandbox_pods import AGENT_PORT
from nrl_api.schema.base import Json
from nrl_api.spec.root import Spec
from nrl_api.spec.sandbox import HOSTNAME, WORKING_FOLDER, SandboxPoolSpec
from nrl_operator.manifests import services
from nrl_operator.manifests.containers import CONTAINER_SECURITY
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.merge import layer, merge
from nrl_operator.manifests.volumes import volume_mount

RESERVATION_GROUP = "sandboxes"
_KEY_VARIABLE = "NRL_SANDBOX_KEY"  # The agent lets in only a client that knows its value.
_AGENT_VOLUME_PATH = "/nrl-agent"
_AGENT_FOLDER = f"{_AGENT_VOLUME_PATH}/agent"
_INSTALL_SCRIPT = f"import nrl_pod.sandbox as agent, shutil; shutil.copytree(agent.__path__[0], '{_AGENT_FOLDER}')"
_LOCKED_DOWN = CONTAINER_SECURITY | {"readOnlyRootFilesystem": True}
# A look-up then fails at once, and the pod does not learn the cluster's names.
_NO_DNS = {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}


def pod_name(owner: Owner, slot: int) -> str:
    return f"{owner.name[:30]}-{owner.pod_uid[:8]}-sandbox-{slot}"


def pod(owner: Owner, pod_template: Json, cluster_uid: str, slot: int, row_image: str | None = None) -> Json:
    """Returns the pod for a slot of the pool, with a row's image in place of the pool's if one is given."""
    metadata = owner.metadata_under(cluster_uid, name=pod_name(owner, slot))
    metadata["labels"][names.SLOT_LABEL] = str(slot)
    if row_image:
        metadata["annotations"] = {names.ROW_IMAGE_ANNOTATION: row_image}
        pod_template = merge(pod_template, {"spec": {"containers": [{"name": names.SANDBOX_ROLE, "image": row_image}]}})
    return {"apiVersion": "v1", "kind": "Pod", **merge(pod_template, {"metadata": metadata})}


def template(owner: Owner, spec: Spec, site: Site) -> Json:
    """Returns the template of the pods of `spec.sandbox_pool`."""
    pool = spec.sandbox_pool
    assert pool
    pod_spec = {
        "restartPolicy": "Never",  # Only a new pod is sure to be clean.
        "terminationGracePeriodSeconds": 1,
        "hostname": HOSTNAME,  # What a command prints must not depend on the pod that it got.
        "runtimeClassName": pool.runtime_class_name,
        "initContainers": [_installer(pool, site)],
        "containers": [_container(pool, site)],
        "volumes": _volumes(pool),
    }
    if not pool.allow_egress:
        pod_spec |= _NO_DNS
    labels = {names.ROLE_LABEL: names.SANDBOX_ROLE}
    return services.guest_template(owner, spec, site, pool, pod_spec, labels)


def with_admitted_placement(pod_template: Json, placement: Json) -> Json:
    """Adds the node selector and the tolerations that Kueue has given the reservation, from its ResourceFlavor."""
    known = pod_template["spec"].get("tolerations", ())
    tolerations = [toleration for toleration in placement.get("tolerations", ()) if toleration not in known]
    return layer(pod_template, {"spec": placement | {"tolerations": tolerations}})


def reservation(owner: Owner, spec: Spec, site: Site) -> list[Json]:
    """Returns the RayCluster's worker group that makes Kueue count the sandboxes, if the run needs one.

    Kueue reserves quota for a group's `replicas`, and KubeRay creates no more pods than its `maxReplicas`. So the run
    is admitted with its sandboxes or not at all. Pods that were queued apart could wait for ever behind a run that
    waits for them.
    """
    pool = spec.sandbox_pool
    if not pool or site.profile.scheduler not in (None, "kueue"):
        return []
    # Also without `spec.queue`, since Kueue may put the run into its namespace's default queue.
    counts = {"replicas": pool.size, "minReplicas": 0, "maxReplicas": 0}
    return [{"groupName": RESERVATION_GROUP, **counts, "rayStartParams": {}, "template": template(owner, spec, site)}]


def _installer(pool: SandboxPoolSpec, site: Site) -> Json:
    return {
        "name": "install-agent",
        "image": site.operator_image,
        "command": ["python", "-I", "-c", _INSTALL_SCRIPT],
        "resources": _resources(pool),  # They add nothing to the pod's, and a quota may demand some.
        "securityContext": _LOCKED_DOWN,
        "volumeMounts": [volume_mount("nrl-agent", _AGENT_VOLUME_PATH)],
    }


def _container(pool: SandboxPoolSpec, site: Site) -> Json:
    agent = ["python3", "-I", "-S", "-B", f"{_AGENT_FOLDER}/__main__.py", f"--port={AGENT_PORT}"]
    return {
        "name": names.SANDBOX_ROLE,
        "image": pool.image or site.operator_image,  # That has Python, and every installation can pull it.
        "command": [*agent, *pool.agent_arguments()],
        "workingDir": WORKING_FOLDER,
        "env": [{"name": _KEY_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
        # It needs no other probe: an agent that ends takes its pod along, and the trainer reports one that hangs.
        "startupProbe": {"tcpSocket": {"port": AGENT_PORT}, "periodSeconds": 1, "failureThreshold": 300},
        "resources": _resources(pool),
        "securityContext": _LOCKED_DOWN,
        "volumeMounts": [
            volume_mount("nrl-agent", _AGENT_VOLUME_PATH) | {"readOnly": True},
            volume_mount("nrl-work", WORKING_FOLDER),
            volume_mount("nrl-tmp", "/tmp"),
            *(volume_mount(f"nrl-folder-{index}", folder) for index, folder in enumerate(pool.extra_folders)),
        ],
    }


def _resources(pool: SandboxPoolSpec) -> Json:
    """Names no disk, since Kueue admits nothing that asks for a resource which its ClusterQueue does not cover."""
    requests = {"cpu": pool.cpu or "250m", "memory": pool.memory}
    return {"requests": requests, "limits": {"memory": _in_mebibytes(pool.container_memory_bytes())}}


def _volumes(pool: SandboxPoolSpec) -> list[Json]:
    bounded = {"emptyDir": {"sizeLimit": _in_mebibytes(pool.volume_bytes())}}
    writable = ["nrl-work", "nrl-tmp", *(f"nrl-folder-{index}" for index in range(len(pool.extra_folders)))]
    return [{"name": "nrl-agent", "emptyDir": {}}, *({"name": name, **bounded} for name in writable)]


def _in_mebibytes(size: int) -> str:
    return f"{math.ceil(size / 2**20)}Mi"
