"""What goes into the cluster: KubeRay, our chart, and a namespace's claims."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from e2e.cluster.shell import CHECKOUT, KUBECONFIG, WORKSPACE, kubectl, run, until
from nrl_api.schema.base import Json
from nrl_operator.manifests.disruption import with_dead_node_toleration
from nrl_operator.manifests.merge import merge

OPERATOR_NAMESPACE = "nrl-system"
CLAIM = "nrl-workspace"
# Elsewhere, the checkout's .venv cannot run in a pod, and the real trainer image takes its place.
MOUNTS_CHECKOUT = sys.platform == "linux"
_VOLUMES = {CLAIM: WORKSPACE} | (
    {"nrl-checkout": CHECKOUT, "nrl-python": Path(sys.base_prefix)} if MOUNTS_CHECKOUT else {}
)


def apply(*objects: Json) -> None:
    kubectl("apply", "--filename=-", data=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def namespace(name: str) -> Json:
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def kuberay(folder: Path, image: str) -> None:
    """With KubeRay's own CRDs, RBAC and defaults. It leaves a dead node early, as docs/install.md advises."""
    home = "kuberay-system"
    name = "kuberay-operator"
    apply(namespace(home))
    kubectl("apply", "--server-side", f"--filename={folder / 'config/crd/bases'}")
    rbac = folder / "config/rbac"
    kubectl("apply", f"--namespace={home}", f"--filename={rbac}/role.yaml", f"--filename={rbac}/service_account.yaml")
    container = {
        "name": name,
        "image": image,
        "args": ["--enable-leader-election=false"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    pod = {"serviceAccountName": name, "securityContext": security, "containers": [container]}
    apply(
        {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": name},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": home}],
        },
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": name, "namespace": home},
            "spec": {
                "selector": {"matchLabels": {"app": name}},
                "template": with_dead_node_toleration({"metadata": {"labels": {"app": name}}, "spec": pod}),
            },
        },
    )


def chart(operator_image: str, trainer_image: str, *, offline: bool, mounted: bool = MOUNTS_CHECKOUT) -> None:
    ray: Json = {"name": "ray", "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}] if offline else []}
    pod: Json = {"containers": [ray]}
    if mounted:
        ray["env"].append({"name": "PATH", "value": f"{CHECKOUT}/.venv/bin:/usr/local/bin:/usr/bin:/bin"})
        # Not the whole checkout, which holds the cluster's keys.
        parts = (".venv", "crds", "operator", "trainer")
        mounts = [{"name": "nrl-checkout", "mountPath": str(CHECKOUT / part), "subPath": part} for part in parts]
        mounts.append({"name": "nrl-python", "mountPath": sys.base_prefix})
        ray["volumeMounts"] = [mount | {"readOnly": True} for mount in mounts]
        pod["volumes"] = [
            {"name": name, "persistentVolumeClaim": {"claimName": name}} for name in _VOLUMES.keys() - {CLAIM}
        ]
        pod["volumes"].sort(key=lambda volume: volume["name"])
    values = {
        "images": {"operator": operator_image, "trainerCpu": trainer_image, "trainerCuda": trainer_image},
        "runs": {"podTemplate": {"spec": pod}},
    }
    apply(namespace(OPERATOR_NAMESPACE))
    _upgrade(values)


@contextmanager
def other_values(**changes: object) -> Iterator[None]:
    values = json.loads(helm("get", "values", "nrl", "--output=json"))
    try:
        _upgrade(merge(values, changes))
        yield
    finally:
        _upgrade(values)


def helm(*arguments: str | Path, data: str | None = None) -> str:
    return run("helm", f"--kubeconfig={KUBECONFIG}", f"--namespace={OPERATOR_NAMESPACE}", *arguments, data=data)


def _upgrade(values: Json) -> None:
    flags = ("--install", "--values=-", "--wait", "--timeout=3m")
    helm("upgrade", "nrl", CHECKOUT / "charts/nrl", *flags, data=json.dumps(values))


def namespace_for_runs(name: str) -> None:
    """All nodes see the same disk, so a host path serves as ReadWriteMany storage."""
    objects = [namespace(name)]
    for claim, path in _VOLUMES.items():
        volume = f"{name}-{claim}"
        size = {"storage": "100Gi"}
        both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        reserved = {"claimRef": {"namespace": name, "name": claim}, "hostPath": {"path": str(path)}, "capacity": size}
        objects += [
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": both | reserved},
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": claim, "namespace": name},
                "spec": both | {"volumeName": volume, "resources": {"requests": size}},
            },
        ]
    apply(*objects)
    until("the namespace's service account", lambda: kubectl("get", f"--namespace={name}", "serviceaccount/default"))
    kubectl("wait", f"--namespace={name}", "pvc", *_VOLUMES, "--for=jsonpath={.status.phase}=Bound", "--timeout=120s")
