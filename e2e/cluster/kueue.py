"""The real Kueue, for the tests that need it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import yaml

from e2e.cluster import addons, images, providers, tools
from e2e.cluster.shell import kubectl, run, until
from nrl_api.schema.base import Json

API = "kueue.x-k8s.io/v1beta2"
_NAMESPACE = "kueue-system"
_QUEUE_RESOURCES = "localqueues,clusterqueues,resourceflavors,workloadpriorityclasses"


@contextmanager
def installed(*, elastic_jobs: bool = False) -> Iterator[None]:
    """Installs Kueue for the length of the block."""
    folder = tools.kueue()
    provider = providers.current()
    assert provider
    image = images.controller(folder)
    provider.load(image)
    defaults = yaml.safe_load((folder / "charts/kueue/values.yaml").read_text())
    config = yaml.safe_load(defaults["managerConfig"]["controllerManagerConfigYaml"])
    config["leaderElection"]["leaderElect"] = False  # A busy machine would make it lose the lease.
    config["waitForPodsReady"] = {"timeout": "30m"}  # As is the default from 0.19 on.
    manager = {
        "image": {"repository": f"localhost/{image.name}", "tag": image.tag, "pullPolicy": "Never"},
        "resources": {"requests": {"cpu": "10m"}},
    }
    values = {
        "controllerManager": {
            "featureGates": [
                {"name": "VisibilityOnDemand", "enabled": False},
                {"name": "ElasticJobsViaWorkloadSlices", "enabled": elastic_jobs},
            ],
            "manager": manager,
            "livenessProbe": {"timeoutSeconds": 20},
            "readinessProbe": {"timeoutSeconds": 20, "periodSeconds": 2, "failureThreshold": 30},
        },
        "managerConfig": {"controllerManagerConfigYaml": json.dumps(config)},
    }
    helm = ("helm", "template", "kueue", folder / "charts/kueue", f"--namespace={_NAMESPACE}", "--values=-")
    rendered = filter(None, yaml.safe_load_all(run(*helm, data=json.dumps(values))))
    # The namespace cluster has no aggregation layer.
    objects = yaml.safe_dump_all(document for document in rendered if document["kind"] != "APIService")
    addons.apply(addons.namespace(_NAMESPACE))
    try:
        kubectl("apply", "--server-side", "--force-conflicts", "--filename=-", data=objects)
        kubectl("rollout", "status", f"--namespace={_NAMESPACE}", "deployment/kueue-controller-manager", "--timeout=5m")
        yield
        kubectl("delete", _QUEUE_RESOURCES, "--all", "--timeout=2m")  # While it is there to lift its finalizers.
    finally:
        kubectl("delete", "--ignore-not-found", "--wait=false", "--filename=-", data=objects)


def create_queue(name: str, quota: dict[str, str]) -> None:
    """Creates or updates a queue in the namespace `default`, with the priorities `low` and `high`."""

    def kueue_object(kind: str, name: str, **fields: object) -> Json:
        return {"apiVersion": API, "kind": kind, "metadata": {"name": name}, **fields}

    flavor = {"name": name, "resources": [{"name": key, "nominalQuota": value} for key, value in quota.items()]}
    spec = {
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [{"coveredResources": list(quota), "flavors": [flavor]}],
    }

    def apply_objects() -> bool:
        addons.apply(
            kueue_object("ResourceFlavor", name),
            kueue_object("ClusterQueue", name, spec=spec),
            kueue_object("LocalQueue", name, spec={"clusterQueue": name}),
            kueue_object("WorkloadPriorityClass", "low", value=1),
            kueue_object("WorkloadPriorityClass", "high", value=2),
        )
        return True

    until("Kueue's webhook", apply_objects, every=2)
