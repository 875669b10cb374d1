"""The peer of the launch benchmark: a RayJob on an RLRun's pods, without what nrl adds to them."""

import json
import shlex
import shutil

from bench import cluster
from e2e.cluster import tools
from e2e.cluster.shell import TOOLS, WORKSPACE
from nrl_api.schema.base import Json
from nrl_api.spec.pods import STORAGE_PATH
from nrl_api.spec.root import Spec
from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.merge import merge

_WGET = "bench/wget"  # On the claim.
_PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


def provide_wget() -> None:
    """Puts wget on the claim. KubeRay's own probes need it, and the image has none."""
    tools.from_conda("wget", ["wget"])
    if not (WORKSPACE / _WGET).exists():
        shutil.copytree(TOOLS / "wget", WORKSPACE / _WGET, symlinks=True)


def equivalent_of(run: Json, *, tuned: bool) -> Json:
    """Returns a RayJob that runs the same entrypoint. A tuned one submits over HTTP and probes every second."""
    (operator,) = cluster.get(*cluster.OPERATOR_DEPLOYMENT)["spec"]["template"]["spec"]["containers"]
    site = Site.model_validate(json.loads(operator["env"][0]["value"])["site"])
    cluster_spec = objects.ray_cluster(Owner("", "", ""), Spec.model_validate(run["spec"]), site, 1, "")["spec"]
    for group in (cluster_spec["headGroupSpec"], *cluster_spec["workerGroupSpecs"]):
        group["template"] = _plain_template(group["template"]["spec"], tuned=tuned)
    spec = {"entrypoint": shlex.join(run["spec"]["entrypoint"]), "rayClusterSpec": cluster_spec, "backoffLimit": 1}
    if tuned:
        spec["submissionMode"] = "HTTPMode"
    else:  # Its resources are KubeRay's defaults; it needs a template for the mounts.
        pod = cluster_spec["headGroupSpec"]["template"]["spec"]
        resources = {"requests": {"cpu": "500m", "memory": "200Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
        submitter = pod["containers"][0] | {"resources": resources}
        spec["submitterPodTemplate"] = {"spec": pod | {"containers": [submitter], "restartPolicy": "Never"}}
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": run["metadata"], "spec": spec}


def _plain_template(pod: Json, *, tuned: bool) -> Json:
    """Returns a pod template without nrl's sidecar, hooks, probes and authentication."""
    ray = pod["containers"][0]
    quick_probe = ray["readinessProbe"] | {"periodSeconds": 1}
    probes = {"readinessProbe": quick_probe, "livenessProbe": quick_probe | {"failureThreshold": 300}} if tuned else {}
    variables = {
        variable["name"]: variable["value"]
        for variable in ray["env"]
        if "value" in variable and variable["name"].isidentifier()
    }
    variables |= {"RAY_AUTH_MODE": "disabled", "PATH": f"{variables['PATH']}:{STORAGE_PATH}/{_WGET}/bin"}
    env = [{"name": name, "value": value} for name, value in variables.items()]
    ray = merge(ray, dict.fromkeys(("lifecycle", *_PROBES)) | probes) | {"env": env}
    return {"spec": merge(pod, {"terminationGracePeriodSeconds": None}) | {"containers": [ray]}}
