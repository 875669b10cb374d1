"""Checks what an administrator installs: Kubernetes, our CRD and operator, and KubeRay."""

import json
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
from nrl_api.schema.versions import major_minor
from nrl_operator.manifests.inputs import Site

_INSTALL_CHART = "install nrl's Helm chart, or choose a cluster with --context"
_MIN_KUBERNETES = (1, 30)
_MIN_KUBERAY = (1, 5)


@dataclass(frozen=True)
class OperatorDeployment:
    """A Deployment of nrl's operator, with what its settings say."""

    kubectl_arguments: str  # They name it, as in `-n system deployment/nrl`.
    ready: bool
    watches_namespace: bool
    site: Site | None  # None if this plugin cannot read the chart's values.


def check_server(cluster: ClusterView) -> Iterator[Finding]:
    """Checks the version of Kubernetes, and that the namespace exists."""
    version = cluster.kubernetes_version()
    if _is_too_old(version, _MIN_KUBERNETES):
        yield Check.CLUSTER.problem(f"Kubernetes {version} is too old", "upgrade to {}.{}".format(*_MIN_KUBERNETES))
    else:
        yield Check.CLUSTER.ok(f"Kubernetes {version}; checking the namespace {cluster.namespace}")
    if cluster.get("namespaces", cluster.namespace) == {}:
        yield Check.CLUSTER.problem(f"there is no namespace {cluster.namespace}", "choose another with -n")


def check_crd(cluster: ClusterView) -> Iterator[Finding]:
    """Checks that the cluster's RLRun has every field that the plugin knows.

    It reads the published OpenAPI schema, which every user may do, and not the CRD.
    """
    if names.API_VERSION not in cluster.apis:
        yield Check.CRD.problem(f"the cluster has no RLRun resource of {names.API_VERSION}", _INSTALL_CHART)
        return
    schemas = cluster.get_raw(f"/openapi/v3/apis/{names.API_VERSION}")["components"]["schemas"]
    installed_schema: Object = next((schemas[name] for name in schemas if name.endswith(f".{names.KIND}")), {})
    installed_paths = {path for path, _, _ in openapi.fields(installed_schema)}
    spec_schema = openapi.schema_of(RLRun)["properties"]["spec"]
    missing_paths = []
    for path, _, _ in openapi.fields(spec_schema, "spec"):
        parent = path.rpartition(".")[0]
        if path not in installed_paths and parent in installed_paths:  # A missing section is named once.
            missing_paths.append(path)
    if missing_paths:
        message = f"the cluster's RLRun is older than this plugin, and lacks {', '.join(missing_paths)}"
        yield Check.CRD.warning(message, "upgrade nrl's Helm chart to use these")
    else:
        yield Check.CRD.ok(f"{names.RESOURCE} has every field that this plugin knows")


def check_operator(cluster: ClusterView, seconds: int) -> Iterator[Finding]:
    """Creates a suspended run, and checks that the operator gives it a status within `seconds`."""
    if names.API_VERSION not in cluster.apis:
        yield Check.OPERATOR.unknown("it cannot be tried without the RLRun resource")
        return
    if not probe.is_allowed(cluster):
        yield Check.OPERATOR.unknown("trying it takes the rights to create, get and delete a run")
        return
    try:
        with probe.temporary_run(cluster.kubectl, probe.suspended_run_document()) as updates:
            deadline = time.monotonic() + seconds
            last_update = next(run for run in updates if observed_phase(run) or time.monotonic() > deadline)
    except KubectlError as error:
        yield Check.OPERATOR.problem(f"a stopped run to try it with was refused: {error}")
        return
    if observed_phase(last_update):
        yield Check.OPERATOR.ok(f"it answered a run in {cluster.namespace}")
    else:
        yield Check.OPERATOR.problem(f"it did not answer a run in {seconds} s", silent_operator_fix(cluster))


def silent_operator_fix(cluster: ClusterView) -> str:
    """Returns what to do about an operator that gives runs no status."""
    if cluster.deployments is None:
        return f"ask an administrator whether nrl's operator runs, and watches {cluster.namespace}"
    operator = find_operator(cluster)
    if not operator:
        return f"it has no Deployment; {_INSTALL_CHART}"
    if not operator.watches_namespace:
        return f"add {cluster.namespace} to the chart's watchNamespaces"
    return f"see kubectl {'logs' if operator.ready else 'describe'} {operator.kubectl_arguments}"


def find_operator(cluster: ClusterView) -> OperatorDeployment | None:
    """Returns nrl's operator. Of several, it prefers one that watches the namespace."""
    operators = []
    for deployment in cluster.deployments or ():
        for settings in _operator_settings(deployment):
            namespaces = settings.get("watchNamespaces")
            operator = OperatorDeployment(
                kubectl_arguments=_kubectl_arguments(deployment),
                ready=_is_ready(deployment),
                watches_namespace=not namespaces or cluster.namespace in namespaces,
                site=_parse_site(settings),
            )
            operators.append(operator)
    return max(operators, key=lambda operator: operator.watches_namespace, default=None)


def _operator_settings(deployment: Object) -> Iterator[Object]:
    """Yields the settings that the chart gave a Deployment, if it is nrl's operator."""
    if _labels(deployment).get("app.kubernetes.io/name") != "nrl":
        return
    for container in _containers(deployment):
        for variable in container.get("env", ()):
            if variable["name"] == "NRL_SETTINGS":
                yield json.loads(variable["value"].replace("$$", "$"))


def _parse_site(settings: Object) -> Site | None:
    try:
        return Site.model_validate(settings.get("site"))
    except ValidationError:
        return None  # A newer chart wrote them.


def check_kuberay(cluster: ClusterView) -> Iterator[Finding]:
    """Checks that KubeRay's CRD is installed, and that its operator is ready and new enough."""
    install = "install KubeRay {}.{} or later".format(*_MIN_KUBERAY)
    if "ray.io/v1" not in cluster.apis:
        yield Check.KUBERAY.problem("the cluster has no RayCluster resource of ray.io/v1", install)
        return
    yield Check.KUBERAY.ok("the cluster has the RayCluster resource")
    if cluster.deployments is None:
        yield Check.KUBERAY.unknown("whether its operator runs: you may not list all Deployments")
        return
    deployment = max(filter(_is_kuberay, cluster.deployments), key=_is_ready, default=None)
    if not deployment:
        yield Check.KUBERAY.warning("its operator has no Deployment", f"unless your cloud runs it for you, {install}")
        return
    image = _containers(deployment)[0]["image"]
    if not _is_ready(deployment):
        fix = f"see kubectl describe {_kubectl_arguments(deployment)}"
        yield Check.KUBERAY.problem("its operator is not ready", fix)
    elif _is_too_old(_image_tag(image), _MIN_KUBERAY):
        yield Check.KUBERAY.problem(f"{image} is too old", install)
    else:
        yield Check.KUBERAY.ok(f"its operator is ready, as {image}")


def _is_too_old(version: str, minimum: tuple[int, int]) -> bool:
    """Whether a version is known to be below the minimum. One that cannot be read passes."""
    return (major_minor(version) or minimum) < minimum


def _image_tag(image: str) -> str:
    without_digest = image.partition("@")[0]
    name_and_tag = without_digest.rpartition("/")[2]  # A registry's port has a colon too.
    return name_and_tag.partition(":")[2]


def _is_kuberay(deployment: Object) -> bool:
    return "kuberay-operator" in (deployment["metadata"]["name"], *_labels(deployment).values())


def _containers(deployment: Object) -> list[Object]:
    return list(deployment["spec"]["template"]["spec"]["containers"])


def _labels(deployment: Object) -> dict[str, str]:
    return dict(deployment["metadata"].get("labels", {}))


def _is_ready(deployment: Object) -> bool:
    return bool(deployment.get("status", {}).get("readyReplicas"))


def _kubectl_arguments(deployment: Object) -> str:
    return "-n {namespace} deployment/{name}".format_map(deployment["metadata"])
