"""Checks, with server-side dry runs, whether the API server would admit a run and its pods."""

import re
from collections.abc import Iterator

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import KubectlError, Object
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding
from kubectl_nrl.doctor.pod_models import PodSet, PodSpec, section_of
from nrl_api import names
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_api.spec.recovery import Storage
from nrl_operator.manifests import objects, sandboxes, services
from nrl_operator.manifests.inputs import Owner, Site


def check_run(cluster: ClusterView, run: RLRun) -> Iterator[Finding]:
    """Checks that the API server would create the RLRun."""
    name = run.metadata.name
    if names.API_VERSION not in cluster.apis or not cluster.can_i("create", names.RESOURCE):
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


def dry_run_pods(
    cluster: ClusterView, run: RLRun, site: Site, *, site_known: bool
) -> tuple[list[PodSet], list[Finding]]:
    """Dry-runs one pod of each role, and returns the pods as admitted and one finding for each role.

    An admitted pod has what LimitRanges, runtime classes and webhooks add. A role whose template is malformed has no
    pod set.
    """
    owner = Owner(cluster.namespace, run.metadata.name, names.NO_UID)
    pod_sets = []
    findings = []
    for role, replicas, template in _pod_templates(owner, run, site):
        metadata = template["metadata"] | {"generateName": f"{run.metadata.name}-{role.split()[0]}-"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        try:
            pod = cluster.dry_run(pod)
            finding = Check.PODS.ok(f"the API server admits a {role} pod")
        except KubectlError as error:
            finding = _explain_refusal(role, error, site_known=site_known)
        try:
            pod_sets.append(PodSet(role, replicas, PodSpec.model_validate(pod["spec"])))
        except ValidationError as error:
            first_error = error.errors()[0]
            field = f"{section_of(role)}.podTemplate.spec.{openapi.dotted(first_error['loc'])}"
            finding = Check.PODS.problem(f"{field}: {first_error['msg']}", "see kubectl explain pod.spec")
        findings.append(finding)
    return pod_sets, findings


def _pod_templates(owner: Owner, run: RLRun, site: Site) -> Iterator[tuple[str, int, Object]]:
    """Yields each role with its number of replicas and the pod template that the operator would build."""
    spec = run.spec
    if not spec.storage:  # That is reported already, and the rest can still be checked.
        spec = spec.model_copy(update={"storage": Storage.model_validate({"uri": "s3://none"})})
    ray_spec = objects.ray_cluster(owner, spec, site, 1, "token")["spec"]
    yield "head", 1, ray_spec["headGroupSpec"]["template"]
    for group in ray_spec["workerGroupSpecs"]:
        if workers := spec.workers.get(group["groupName"]):  # The first segment stands for all.
            yield group["groupName"], workers.replicas, group["template"]
    for service in services.services_of(spec):
        yield f"{service.name} service", service.replicas, services.template(owner, spec, site, service)
    if pool := spec.sandbox_pool:
        yield names.SANDBOX_ROLE, pool.size, sandboxes.template(owner, spec, site)


def _explain_refusal(role: str, error: KubectlError, *, site_known: bool) -> Finding:
    reason = str(error)
    if error.lacks_right:
        return Check.PODS.unknown(f"whether a {role} pod is admitted: you may not create pods")
    if "exceeded quota" in reason:  # This is admission's last step, and the quota check covers the whole run.
        return Check.PODS.ok(f"the API server admits a {role} pod, quotas aside")
    if "security context constraint" in reason and "runAsUser" in reason:
        return Check.PODS.problem(f"OpenShift refuses a {role} pod: {reason}", "set assignedUser: true in the profile")
    message = f"the API server refuses a {role} pod: {reason}"
    fix = f"change {section_of(role)}"
    if not site_known and re.search("denied|must specify", reason):
        # The chart's own template or images may well meet a site's policy.
        return Check.PODS.warning(message, f"{fix}, unless the chart's values see to it")
    return Check.PODS.problem(message, fix)
