"""Runs every check of the cluster and of a run. A check that fails does not stop the others.

Checks are generators, so a table of them asks the cluster nothing until `_collect` iterates over it and catches each
one's errors.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from kubectl_nrl.cluster import profiles
from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError
from kubectl_nrl.doctor import (
    admission,
    hardware,
    installation,
    network,
    probe,
    queues,
    quota,
    references,
    rights,
    volumes,
)
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding
from kubectl_nrl.launch.local_paths import cluster_errors
from kubectl_nrl.manifest.loading import load
from nrl_api.errors import UserError
from nrl_api.names import API_VERSION
from nrl_api.rlprofile import DEFAULT, ProfileSpec
from nrl_api.rlrun import RLRun
from nrl_operator.manifests.inputs import Site

_POD_SECURITY_LABEL = "pod-security.kubernetes.io/enforce"
_POD_SECURITY_LEVELS = ("restricted", "baseline", "privileged")  # The strictest is first.

_Checks = dict[Check, Iterable[Finding]]


def run_checks(
    kubectl: Kubectl, file: str | None, settings: Sequence[str] | None, seconds: int | None
) -> list[Finding]:
    """Checks the cluster, and the run in `file` if there is one. `seconds` limits each wait for a probe."""
    manifest = None
    manifest_problems = []
    try:
        if file is not None:
            manifest = load(file, settings)
            kubectl = in_namespace_of(manifest.run, kubectl)
    except UserError as error:
        manifest = None
        manifest_problems = [Check.MANIFEST.problem(problem) for problem in error.problems]

    try:
        cluster = ClusterView(kubectl)
    except UserError as error:
        if manifest:
            manifest_problems += map(Check.MANIFEST.problem, cluster_errors(manifest))
        return [Check.CLUSTER.problem(str(error)), *manifest_problems]

    profile, profile_findings = _read_profile(cluster, manifest.run.spec.profile if manifest else None)
    checks: _Checks = {
        Check.CLUSTER: installation.check_server(cluster),
        Check.CRD: installation.check_crd(cluster),
        Check.OPERATOR: installation.check_operator(cluster, seconds or probe.OPERATOR_SECONDS),
        Check.KUBERAY: installation.check_kuberay(cluster),
        Check.RIGHTS: rights.check_rights(cluster),
        Check.NETWORK: network.check_policies(cluster, seconds or network.DEFAULT_SECONDS),
        Check.STORAGE: volumes.check_storage(cluster),
        Check.GPUS: hardware.check_gpus(cluster),
        Check.PROFILE: profile_findings,
        Check.MANIFEST: manifest_problems,
    }
    if manifest:
        run = _with_profile(manifest.run, profile)
        manifest_problems += map(Check.MANIFEST.problem, cluster_errors(replace(manifest, run=run)))
        checks[Check.MANIFEST] = chain(manifest_problems, admission.check_run(cluster, manifest.run))
        checks |= _placement_checks(cluster, run, profile)
    return list(_collect(checks))


def check_placement(kubectl: Kubectl, run: RLRun) -> list[Finding]:
    """Checks only whether a run's pods can start: their fit, the quotas, and the objects that they name."""
    cluster = ClusterView(in_namespace_of(run, kubectl))
    profile, profile_findings = _read_profile(cluster, run.spec.profile)
    checks = _placement_checks(cluster, _with_profile(run, profile), profile)
    return [*profile_findings, *_collect(checks)]


def in_namespace_of(run: RLRun | None, kubectl: Kubectl) -> Kubectl:
    """Returns `kubectl` pointed at the namespace that the run names, if it names one."""
    if not run or not run.metadata.namespace:
        return kubectl
    if kubectl.namespace not in (None, run.metadata.namespace):
        raise UserError(
            f"metadata.namespace is {run.metadata.namespace}, but -n says {kubectl.namespace}; leave one out"
        )
    return replace(kubectl, namespace=run.metadata.namespace)


def _with_profile(run: RLRun, profile: ProfileSpec) -> RLRun:
    return run.model_copy(update={"spec": profile.fill(run.spec)})


def _read_profile(cluster: ClusterView, name: str | None) -> tuple[ProfileSpec, list[Finding]]:
    """Returns the RLProfile's spec and the findings about it. The spec is empty if none exists or can be read."""
    if API_VERSION not in cluster.apis:
        return ProfileSpec(), []
    try:
        profile = profiles.from_cluster(cluster.kubectl, name)
    except UserError as error:
        return ProfileSpec(), [Check.PROFILE.problem(problem) for problem in error.problems]
    subject = f"the profile {name or DEFAULT}"
    if not profile:
        return ProfileSpec(), [Check.PROFILE.unknown(f"what {subject} adds: you may not read it")]
    if not profile.model_fields_set:
        return profile, []
    return profile, [_check_pod_security(cluster, profile, subject)]


def _check_pod_security(cluster: ClusterView, profile: ProfileSpec, subject: str) -> Finding:
    namespace = cluster.get("namespaces", cluster.namespace) or {}
    enforced = namespace.get("metadata", {}).get("labels", {}).get(_POD_SECURITY_LABEL)
    needed = profile.pod_security
    stricter_levels = _POD_SECURITY_LEVELS[: _POD_SECURITY_LEVELS.index(needed)]
    if enforced in stricter_levels:
        message = f"{subject} needs the Pod Security level {needed}, but {cluster.namespace} enforces {enforced}"
        return Check.PROFILE.problem(message, f"choose another profile, or ask for the label {_POD_SECURITY_LABEL}")
    return Check.PROFILE.ok(f"{subject} applies")


def _placement_checks(cluster: ClusterView, run: RLRun, profile: ProfileSpec) -> _Checks:
    return {
        Check.PODS: _check_pods(cluster, run, profile),
        Check.QUEUE: queues.check_queue(cluster, run.spec, profile.scheduler),
        Check.DEVICES: queues.check_devices(cluster, run.spec),
    }


def _check_pods(cluster: ClusterView, run: RLRun, profile: ProfileSpec) -> Iterator[Finding]:
    """Builds the run's pods as the operator would, and runs the checks that need them."""
    operator = installation.find_operator(cluster)
    chart_site = operator.site if operator else None
    if chart_site is None:
        yield Check.PODS.unknown("what the chart's values add to pods; the checks below assume its defaults")
    site = (chart_site or Site()).with_profile(profile).for_kubernetes(cluster.kubernetes_version())
    pod_sets, findings = admission.dry_run_pods(cluster, run, site, site_known=chart_site is not None)
    yield from findings

    checks: _Checks = {}
    if len(pod_sets) == len(findings):
        checks[Check.FIT] = hardware.check_fit(cluster, pod_sets)
        checks[Check.QUOTA] = quota.check_quotas(cluster, pod_sets)
    else:
        for check in (Check.FIT, Check.QUOTA):
            checks[check] = [check.unknown("a pod's template must be mended first")]
    referenced = references.find_references(run.spec, site)
    checks[Check.CLAIMS] = volumes.check_claims(cluster, referenced, pod_sets)
    checks[Check.CONFIG] = references.check_secrets_and_config_maps(cluster, referenced)
    yield from _collect(checks)


def _collect(checks: _Checks) -> Iterator[Finding]:
    """Yields the findings of each check in turn. An error that ends a check becomes its last finding."""
    for check, findings in checks.items():
        try:
            yield from findings
        except UserError as error:
            if isinstance(error, KubectlError) and error.lacks_right:
                yield check.unknown(str(error))
            else:
                yield check.problem(f"the check failed: {error}", "try again")
