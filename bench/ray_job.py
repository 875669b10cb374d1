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
    """KubeRay's own probes need it, and the image has none."""
    tools.from_conda("wget", ["wget"])
    if not (WORKSPACE / _WGET).exists():
        shutil.copytree(TOOLS / "wget", WORKSPACE / _WGET, symlinks=True)


def like(run: Json, *, tuned: bool) -> Json:
    (operator,) = cluster.get(*cluster.OPERATOR)["spec"]["template"]["spec"]["containers"]
    site = Site.model_validate(json.loads(operator["env"][0]["value"])["site"])
    groups = objects.ray_cluster(Owner("", "", ""), Spec.model_validate(run["spec"]), site, 1, "")["spec"]
    for group in (groups["headGroupSpec"], *groups["workerGroupSpecs"]):
        group["template"] = _plain(group["template"]["spec"], tuned=tuned)
    spec = {"entrypoint": shlex.join(run["spec"]["entrypoint"]), "rayClusterSpec": groups, "backoffLimit": 1}
    if tuned:
        spec["submissionMode"] = "HTTPMode"
    else:  # Its resources are KubeRay's defaults; it needs a template for the mounts.
        pod = groups["headGroupSpec"]["template"]["spec"]
        resources = {"requests": {"cpu": "500m", "memory": "200Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
        submitter = pod["containers"][0] | {"resources": resources}
        spec["submitterPodTemplate"] = {"spec": pod | {"containers": [submitter], "restartPolicy": "Never"}}
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": run["metadata"], "spec": spec}


def _plain(pod: Json, *, tuned: bool) -> Json:
    ray = pod["containers"][0]
    quick = ray["readinessProbe"] | {"periodSeconds": 1}
    probes = {"readinessProbe": quick, "livenessProbe": quick | {"failureThreshold": 300}} if tuned else {}
    variables = {each["name"]: each["value"] for each in ray["env"] if "value" in each and each["name"].isidentifier()}
    variables |= {"RAY_AUTH_MODE": "disabled", "PATH": f"{variables['PATH']}:{STORAGE_PATH}/{_WGET}/bin"}
    env = [{"name": name, "value": value} for name, value in variables.items()]
    ray = merge(ray, dict.fromkeys(("lifecycle", *_PROBES)) | probes) | {"env": env}
    return {"spec": merge(pod, {"terminationGracePeriodSeconds": None}) | {"containers": [ray]}}
