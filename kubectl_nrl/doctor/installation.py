"""Checks what an administrator installs: Kubernetes, our CRD and operator, and KubeRay."""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import KubectlError, Object, observed_phase
from kubectl_nrl.doctor import probe
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding
from nrl_api import names
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_operator.manifests.inputs import Site

INSTALL = "install nrl's Helm chart, or choose a cluster with --context"
_KUBERNETES = (1, 29)
_KUBERAY = (1, 5)


@dataclass(frozen=True)
class Operator:
    name: str
    ready: bool
    watches_us: bool
    site: Site | None


def server(cluster: ClusterView) -> Iterator[Finding]:
    version = cluster.raw("/version")["gitVersion"]
    if _older(version, _KUBERNETES):
        yield Check.CLUSTER.problem(f"Kubernetes {version} is too old", "upgrade to {}.{}".format(*_KUBERNETES))
    else:
        yield Check.CLUSTER.ok(f"Kubernetes {version}; checking the namespace {cluster.namespace}")
    if cluster.get("namespaces", cluster.namespace) == {}:
        yield Check.CLUSTER.problem(f"there is no namespace {cluster.namespace}", "choose another with -n")


def crd(cluster: ClusterView) -> Iterator[Finding]:
    """By the published schema, which every user may read, unlike the CRD."""
    if names.API_VERSION not in cluster.apis:
        yield Check.CRD.problem(f"the cluster has no RLRun resource of {names.API_VERSION}", INSTALL)
        return
    published = cluster.raw(f"/openapi/v3/apis/{names.API_VERSION}")["components"]["schemas"]
    theirs: Object = next((each for name, each in published.items() if name.endswith(f".{names.KIND}")), {})
    known = {path for path, _, _ in openapi.fields(theirs)}
    ours = openapi.fields(openapi.schema_of(RLRun)["properties"]["spec"], "spec")
    missing = [path for path, _, _ in ours if path not in known and path.rpartition(".")[0] in known]
    if missing:
        message = f"the cluster's RLRun is older than this plugin, and lacks {', '.join(missing)}"
        yield Check.CRD.warning(message, "upgrade nrl's Helm chart to use these")
    else:
        yield Check.CRD.ok(f"{names.RESOURCE} has every field that this plugin knows")


def operator(cluster: ClusterView, seconds: int) -> Iterator[Finding]:
    if names.API_VERSION not in cluster.apis:
        yield Check.OPERATOR.unknown("it cannot be tried without the RLRun resource")
        return
    if not all(cluster.may(verb, names.RESOURCE) for verb in probe.RIGHTS):
        yield Check.OPERATOR.unknown("trying it takes the rights to create, get and delete a run")
        return
    try:
        with probe.created(cluster.kubectl, probe.document(probe.SPEC | {"suspend": True})) as runs:
            started = time.monotonic()
            last = next(run for run in runs if observed_phase(run) or time.monotonic() - started > seconds)
    except KubectlError as error:
        yield Check.OPERATOR.problem(f"a stopped run to try it with was refused: {error}")
        return
    if observed_phase(last):
        yield Check.OPERATOR.ok(f"it answered a run in {cluster.namespace}")
    else:
        yield Check.OPERATOR.problem(f"it did not answer a run in {seconds} s", why_silent(cluster))


def why_silent(cluster: ClusterView) -> str:
    if cluster.deployments is None:
        return f"ask an administrator whether nrl's operator runs, and watches {cluster.namespace}"
    if not (found := find_operator(cluster)):
        return f"it has no Deployment; {INSTALL}"
    if not found.watches_us:
        return f"add {cluster.namespace} to the chart's watchNamespaces"
    return f"see kubectl {'logs' if found.ready else 'describe'} {found.name}"


def find_operator(cluster: ClusterView) -> Operator | None:
    found = []
    for deployment in cluster.deployments or ():
        for variable in (each for container in _containers(deployment) for each in container.get("env", ())):
            if variable["name"] == "NRL_SETTINGS" and _labels(deployment).get("app.kubernetes.io/name") == "nrl":
                settings = json.loads(variable["value"].replace("$$", "$"))
                watched = cluster.namespace in (settings.get("watchNamespaces") or [cluster.namespace])
                found.append(Operator(_address(deployment), _is_ready(deployment), watched, _site(settings)))
    return max(found, key=lambda each: each.watches_us, default=None)


def _site(settings: Object) -> Site | None:
    try:
        return Site.model_validate(settings.get("site"))
    except ValidationError:
        return None  # Of a newer chart.


def kuberay(cluster: ClusterView) -> Iterator[Finding]:
    install = "install KubeRay {}.{} or later".format(*_KUBERAY)
    if "ray.io/v1" not in cluster.apis:
        yield Check.KUBERAY.problem("the cluster has no RayCluster resource of ray.io/v1", install)
        return
    yield Check.KUBERAY.ok("the cluster has the RayCluster resource")
    if cluster.deployments is None:
        yield Check.KUBERAY.unknown("whether its operator runs: you may not list all Deployments")
        return
    found = [d for d in cluster.deployments if "kuberay-operator" in (d["metadata"]["name"], *_labels(d).values())]
    if not found:
        yield Check.KUBERAY.warning("its operator has no Deployment", f"unless your cloud runs it for you, {install}")
        return
    deployment = max(found, key=_is_ready)
    image = _containers(deployment)[0]["image"]
    if not _is_ready(deployment):
        yield Check.KUBERAY.problem("its operator is not ready", f"see kubectl describe {_address(deployment)}")
    elif _older(image.partition("@")[0].rpartition("/")[2].partition(":")[2], _KUBERAY):
        yield Check.KUBERAY.problem(f"{image} is too old", install)
    else:
        yield Check.KUBERAY.ok(f"its operator is ready, as {image}")


def _older(version: str, least: tuple[int, int]) -> bool:
    match = re.match(r"v?(\d+)\.(\d+)", version)
    return bool(match and (int(match[1]), int(match[2])) < least)


def _containers(deployment: Object) -> list[Object]:
    return list(deployment["spec"]["template"]["spec"]["containers"])


def _labels(deployment: Object) -> dict[str, str]:
    return dict(deployment["metadata"].get("labels", {}))


def _is_ready(deployment: Object) -> bool:
    return bool(deployment.get("status", {}).get("readyReplicas"))


def _address(deployment: Object) -> str:
    return "-n {namespace} deployment/{name}".format_map(deployment["metadata"])
