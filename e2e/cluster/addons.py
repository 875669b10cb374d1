"""Installs what goes into the cluster: KubeRay, our chart, and a namespace's claims."""

import json
import sys
from collections.abc import Iterable, Iterator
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
_HOST_PATHS = {CLAIM: WORKSPACE}  # By the name of the claim.
if MOUNTS_CHECKOUT:
    _HOST_PATHS |= {"nrl-checkout": CHECKOUT, "nrl-python": Path(sys.base_prefix)}


def pipe_to_kubectl(objects: Iterable[Json], *command: str) -> None:
    """Runs a kubectl command on objects. They do not go as a List, for which it would first fetch every schema."""
    kubectl(*command, "--filename=-", data="\n".join(map(json.dumps, objects)))


def apply(*objects: Json) -> None:
    pipe_to_kubectl(objects, "apply")


def namespace(name: str) -> Json:
    """Returns a Namespace that enforces the `restricted` level of Pod Security."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def install_kuberay(folder: Path, image: str) -> None:
    """Installs KubeRay with its own CRDs, RBAC and defaults. It leaves dead nodes early, as docs/install.md advises."""
    kuberay_namespace = "kuberay-system"
    name = "kuberay-operator"
    apply(namespace(kuberay_namespace))
    kubectl("apply", "--server-side", f"--filename={folder / 'config/crd/bases'}")
    rbac = folder / "config/rbac"
    kubectl(
        "apply",
        f"--namespace={kuberay_namespace}",
        f"--filename={rbac}/role.yaml",
        f"--filename={rbac}/service_account.yaml",
    )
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
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": kuberay_namespace}],
        },
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": name, "namespace": kuberay_namespace},
            "spec": {
                "selector": {"matchLabels": {"app": name}},
                "template": with_dead_node_toleration({"metadata": {"labels": {"app": name}}, "spec": pod}),
            },
        },
    )


def install_chart(operator_image: str, trainer_image: str, *, offline: bool, mounted: bool = MOUNTS_CHECKOUT) -> None:
    """Installs or upgrades our chart. With `mounted`, runs use the checkout's code and .venv, and not an image's."""
    ray: Json = {"name": "ray", "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}] if offline else []}
    pod: Json = {"containers": [ray]}
    if mounted:
        ray["env"].append({"name": "PATH", "value": f"{CHECKOUT}/.venv/bin:/usr/local/bin:/usr/bin:/bin"})
        # Not the whole checkout, which holds the cluster's keys.
        folders = (".venv", "crds", "operator", "trainer")
        mounts = [
            {"name": "nrl-checkout", "mountPath": str(CHECKOUT / folder), "subPath": folder} for folder in folders
        ]
        mounts.append({"name": "nrl-python", "mountPath": sys.base_prefix})
        ray["volumeMounts"] = [mount | {"readOnly": True} for mount in mounts]
        claims = sorted(_HOST_PATHS.keys() - {CLAIM})
        pod["volumes"] = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
    values = {
        "images": {"operator": operator_image, "trainerCpu": trainer_image, "trainerCuda": trainer_image},
        "runs": {"podTemplate": {"spec": pod}},
    }
    apply(namespace(OPERATOR_NAMESPACE))
    _upgrade(values)


@contextmanager
def changed_values(**changes: object) -> Iterator[None]:
    """Upgrades the chart with these changes to its values, and undoes them afterwards."""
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
    """Creates a namespace with its claims. All nodes see one disk, so a host path serves as ReadWriteMany storage."""
    objects = [namespace(name)]
    for claim, path in _HOST_PATHS.items():
        volume = f"{name}-{claim}"
        size = {"storage": "100Gi"}
        common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume_spec = {
            "claimRef": {"namespace": name, "name": claim},
            "hostPath": {"path": str(path)},
            "capacity": size,
        }
        objects += [
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": volume},
                "spec": common | volume_spec,
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": claim, "namespace": name},
                "spec": common | {"volumeName": volume, "resources": {"requests": size}},
            },
        ]
    apply(*objects)
    until("the namespace's service account", lambda: kubectl("get", f"--namespace={name}", "serviceaccount/default"))
    kubectl(
        "wait", f"--namespace={name}", "pvc", *_HOST_PATHS, "--for=jsonpath={.status.phase}=Bound", "--timeout=120s"
    )
