"""A healthy cluster, as the stand-in for kubectl serves it, for tests to spoil."""

import json
import os
import sys
from functools import cache
from pathlib import Path

from nrl_api.generate import crd
from nrl_operator.manifests.merge import merge

GPU = "nvidia.com/gpu"
PRODUCT = "nvidia.com/gpu.product"
SECRET = "c2VjcmV0LXZhbHVl"
OUTSIDE_THE_NAMESPACE = ["list nodes", "list deployments.apps", "list storageclasses.storage.k8s.io"]


def named(name, **fields):
    return merge({"metadata": {"name": name}}, fields)


def node(name, product=None, gpus=0, cpu="32", **spec):
    allocatable = {"cpu": cpu, "memory": "256Gi", "pods": "110", GPU: str(gpus)}
    status = {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]}
    return named(name, metadata={"labels": {PRODUCT: product}}, spec=spec, status=status)


def claim(name, mode="ReadWriteMany", phase="Bound", **spec):
    return named(name, spec={"accessModes": [mode], **spec}, status={"phase": phase})


def deployment(name, image, ready=1, **container):
    template = {"spec": {"containers": [{"image": image, **container}]}}
    return named(name, metadata={"namespace": "system"}, spec={"template": template}, status={"readyReplicas": ready})


def operators(ready=1, kuberay="v1.5.0", **settings):
    env = [{"name": "NRL_SETTINGS", "value": json.dumps({"site": {}} | settings)}]
    nrl_operator = merge(
        deployment("nrl-operator", "nrl", ready, env=env), {"metadata": {"labels": {"app.kubernetes.io/name": "nrl"}}}
    )
    return [nrl_operator, deployment("kuberay-operator", f"example.com:5000/operator:{kuberay}", ready)]


def apis(*versions):
    return {"groups": [{"versions": [{"groupVersion": version}]} for version in versions]}


@cache
def healthy():
    schema = crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    taint = {"key": GPU, "value": "present", "effect": "NoSchedule"}
    return {
        "denied": [],
        "refusals": {},
        "podsStart": True,
        "reachable": ["open"],
        "statuses": [{"phase": "Suspended"}],
        "raw": {
            "/apis": apis("nrl.dev/v1alpha1", "ray.io/v1"),
            "/version": {"gitVersion": "v1.34.3"},
            "/openapi/v3/apis/nrl.dev/v1alpha1": {"components": {"schemas": {"dev.nrl.v1alpha1.RLRun": schema}}},
        },
        "objects": {
            "namespaces": [named("research"), named("other")],
            "nodes": [node("cpu"), *(node(name, "NVIDIA-H100", 8, taints=[taint]) for name in "ab")],
            "pods": [named("busy", spec={"nodeName": "a", "containers": [{"resources": {"limits": {GPU: "4"}}}]})],
            "deployments.apps": operators(),
            "persistentvolumeclaims": [claim("nrl-workspace")],
            "storageclasses.storage.k8s.io": [
                named("disk", provisioner="csi", volumeBindingMode="WaitForFirstConsumer")
            ],
            "secrets": [named("hugging-face", data={"token": SECRET})],
            "configmaps": [named("settings", data={"a": "b"})],
        },
    }


class World:
    """Puts the stand-in for kubectl on PATH, and reads back the calls that it got."""

    def __init__(self, folder, monkeypatch):
        self._file = folder / "world.json"
        program = folder / "kubectl"
        program.write_text(f"#!{sys.executable} -IS\n{Path(__file__).with_name('doctor_kubectl.py').read_text()}")
        program.chmod(0o755)
        monkeypatch.setenv("WORLD", str(self._file))
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        self.change()

    def change(self, **changes):
        """Replaces the cluster with the healthy one plus these changes, and forgets all calls."""
        self._file.write_text(json.dumps(merge(healthy(), changes)))
        Path(f"{self._file}.log").write_text("")

    @property
    def calls(self):
        return [json.loads(line) for line in Path(f"{self._file}.log").read_text().splitlines()]

    @property
    def created(self):
        real_calls = (call for call in self.calls if not call["flags"].keys() & {"--dry-run", "--raw"})
        return [call["body"] for call in real_calls if call["verb"] == "create"]

    @property
    def leftovers(self):
        """The names of the objects that were created and not deleted."""
        deleted = {call["words"][1] for call in self.calls if call["verb"] == "delete"}
        owners = set()  # An object is deleted with its owner.
        for document in self.created:
            metadata = document["metadata"]
            owner = metadata["ownerReferences"][0] if "ownerReferences" in metadata else metadata
            owners.add(owner["name"])
        return owners - deleted


def assert_lines(lines, *parts):
    """Asserts that there is one line for each part, and that it contains the part."""
    assert len(lines) == len(parts), lines
    for line, part in zip(lines, parts, strict=True):
        assert part in line
