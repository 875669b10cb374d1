"""Asks the API server, in dry runs, whether it would take a run and its pods."""

import re
from collections.abc import Iterator

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import KubectlError, Object
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding, Verdict
from kubectl_nrl.doctor.pod_models import PodSet, PodSpec
from nrl_api import names
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_api.spec.recovery import Storage
from nrl_operator.manifests import objects, services
from nrl_operator.manifests.inputs import Owner, Site


def run_accepted(cluster: ClusterView, run: RLRun) -> Iterator[Finding]:
    name = run.metadata.name
    if names.API_VERSION not in cluster.apis or not cluster.may("create", names.RESOURCE):
        yield Check.MANIFEST.unknown(f"{name} is valid, but the API server was not asked: you cannot create runs here")
        return
    try:
        cluster.dry_run(run.as_written())
    except KubectlError as error:
        if "AlreadyExists" in str(error):
            yield Check.MANIFEST.warning(f"a run named {name} exists", "launch with another --name, or with --replace")
        else:
            yield Check.MANIFEST.problem(f"the API server refuses {name}: {error}")
    else:
        yield Check.MANIFEST.ok(f"the API server accepts {name}")


def pods_accepted(
    cluster: ClusterView, run: RLRun, site: Site, *, site_known: bool
) -> tuple[list[PodSet], list[Finding]]:
    """Also gives the pods as admitted, with what LimitRanges, runtime classes and webhooks add."""
    groups = []
    findings = []
    for role, replicas, template in _templates(Owner(cluster.namespace, run.metadata.name, names.NO_UID), run, site):
        metadata = template["metadata"] | {"generateName": f"{run.metadata.name}-{role.split()[0]}-"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        try:
            pod = cluster.dry_run(pod)
            finding = Check.PODS.ok(f"the API server admits a {role} pod")
        except KubectlError as error:
            finding = _refusal(role, error, site_known=site_known)
        try:
            groups.append(PodSet(role, replicas, PodSpec.model_validate(pod["spec"])))
        except ValidationError as error:
            fault = error.errors()[0]
            field = f"{_field(role)}.podTemplate.spec.{openapi.dotted(fault['loc'])}"
            finding = Check.PODS.problem(f"{field}: {fault['msg']}", "see kubectl explain pod.spec")
        findings.append(finding)
    return groups, findings


def _templates(owner: Owner, run: RLRun, site: Site) -> Iterator[tuple[str, int, Object]]:
    spec = run.spec
    if not spec.storage:  # That is reported already, and the rest can still be checked.
        spec = spec.model_copy(update={"storage": Storage.model_validate({"uri": "s3://none"})})
    ray = objects.ray_cluster(owner, spec, site, 1, "token")["spec"]
    yield "head", 1, ray["headGroupSpec"]["template"]
    for group in ray["workerGroupSpecs"]:
        if workers := spec.cluster.workers.get(group["groupName"]):  # The first segment stands for all.
            yield group["groupName"], workers.replicas, group["template"]
    for service in spec.services or ():
        yield f"{service.name} service", service.replicas, services.template(owner, spec, site, service)


def _field(role: str) -> str:
    return f"spec.cluster.{role}" if role in names.ROLES else "spec.services"


def _refusal(role: str, error: KubectlError, *, site_known: bool) -> Finding:
    if error.lacks_right:
        return Check.PODS.unknown(f"whether a {role} pod is admitted: you may not create pods")
    if "exceeded quota" in str(error):  # Admission's last step. The check of quotas gives the whole run's figures.
        return Check.PODS.ok(f"the API server admits a {role} pod, quotas aside")
    if "security context constraint" in str(error) and "runAsUser" in str(error):
        return Check.PODS.problem(f"OpenShift refuses a {role} pod: {error}", "set assignedUser: true in the profile")
    # The chart's own template or images may well meet a site's policy.
    unsure = not site_known and re.search("denied|must specify", str(error))
    return Check.PODS.finding(
        Verdict.WARNING if unsure else Verdict.PROBLEM,
        f"the API server refuses a {role} pod: {error}",
        f"change {_field(role)}" + (", unless the chart's values see to it" if unsure else ""),
    )
