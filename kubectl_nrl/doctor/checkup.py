"""Runs every check of the cluster and of a run. A check that fails does not stop the others."""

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
from kubectl_nrl.launch.local_paths import cluster_obstacles
from kubectl_nrl.manifest.loading import load
from nrl_api.errors import UserError
from nrl_api.names import API_VERSION
from nrl_api.rlprofile import DEFAULT, ProfileSpec
from nrl_api.rlrun import RLRun
from nrl_operator.manifests.inputs import Site

_ENFORCE = "pod-security.kubernetes.io/enforce"
_LEVELS = ("restricted", "baseline", "privileged")


def run_checks(
    kubectl: Kubectl, file: str | None, settings: Sequence[str] | None, seconds: int | None
) -> list[Finding]:
    manifest = None
    mistakes = []
    try:
        manifest = None if file is None else load(file, settings)
        kubectl = in_namespace_of(manifest.run if manifest else None, kubectl)
    except UserError as error:
        manifest = None
        mistakes = [Check.MANIFEST.problem(problem) for problem in error.problems]
    try:
        cluster = ClusterView(kubectl)
    except UserError as error:
        obstacles = map(Check.MANIFEST.problem, cluster_obstacles(manifest) if manifest else ())
        return [Check.CLUSTER.problem(str(error)), *mistakes, *obstacles]
    run = filled = manifest.run if manifest else None
    profile, of_profile = _profile(cluster, run.spec.profile if run else None)
    if manifest and run:
        filled = run.model_copy(update={"spec": profile.fill(run.spec)})
        mistakes += map(Check.MANIFEST.problem, cluster_obstacles(replace(manifest, run=filled)))
    checks: dict[Check, Iterable[Finding]] = {
        Check.CLUSTER: installation.server(cluster),
        Check.CRD: installation.crd(cluster),
        Check.OPERATOR: installation.operator(cluster, seconds or probe.OPERATOR_SECONDS),
        Check.KUBERAY: installation.kuberay(cluster),
        Check.RIGHTS: rights.rights(cluster),
        Check.NETWORK: network.policies(cluster, seconds or network.SECONDS),
        Check.STORAGE: volumes.storage(cluster),
        Check.GPUS: hardware.gpus(cluster),
        Check.PROFILE: of_profile,
        Check.MANIFEST: chain(mistakes, admission.run_accepted(cluster, run) if run else ()),
        **(_of_run(cluster, filled, profile) if filled else {}),
    }
    return list(_all(checks))


def check_placement(kubectl: Kubectl, run: RLRun) -> list[Finding]:
    """Only whether a run's pods can start: their fit, the quotas, and all that they name."""
    cluster = ClusterView(in_namespace_of(run, kubectl))
    profile, of_profile = _profile(cluster, run.spec.profile)
    filled = run.model_copy(update={"spec": profile.fill(run.spec)})
    return [*of_profile, *_all(_of_run(cluster, filled, profile))]


def _of_run(cluster: ClusterView, run: RLRun, profile: ProfileSpec) -> dict[Check, Iterable[Finding]]:
    return {
        Check.PODS: _pods(cluster, run, profile),
        Check.QUEUE: queues.queue(cluster, run.spec, profile.scheduler),
        Check.DEVICES: queues.devices(cluster, run.spec),
    }


def in_namespace_of(run: RLRun | None, kubectl: Kubectl) -> Kubectl:
    if not run or not run.metadata.namespace:
        return kubectl
    if kubectl.namespace not in (None, run.metadata.namespace):
        raise UserError(
            f"metadata.namespace is {run.metadata.namespace}, but -n says {kubectl.namespace}; leave one out"
        )
    return replace(kubectl, namespace=run.metadata.namespace)


def _profile(cluster: ClusterView, name: str | None) -> tuple[ProfileSpec, list[Finding]]:
    """An empty one, if there is none to go by."""
    try:
        profile = profiles.from_cluster(cluster.kubectl, name) if API_VERSION in cluster.apis else ProfileSpec()
    except UserError as error:
        return ProfileSpec(), list(map(Check.PROFILE.problem, error.problems))
    title = f"the profile {name or DEFAULT}"
    if not profile:
        return ProfileSpec(), [Check.PROFILE.unknown(f"what {title} adds: you may not read it")]
    if not profile.model_fields_set:
        return profile, []
    labels = (cluster.get("namespaces", cluster.namespace) or {}).get("metadata", {}).get("labels", {})
    enforced = labels.get(_ENFORCE)
    needed = profile.pod_security
    if enforced in _LEVELS and _LEVELS.index(enforced) < _LEVELS.index(needed):
        message = f"{title} needs the Pod Security level {needed}, but {cluster.namespace} enforces {enforced}"
        return profile, [Check.PROFILE.problem(message, f"choose another profile, or ask for the label {_ENFORCE}")]
    return profile, [Check.PROFILE.ok(f"{title} applies")]


def _pods(cluster: ClusterView, run: RLRun, profile: ProfileSpec) -> Iterator[Finding]:
    operator = installation.find_operator(cluster)
    if not (site := operator.site if operator else None):
        yield Check.PODS.unknown("what the chart's values add to pods; the checks below assume its defaults")
    known = site is not None
    site = (site or Site()).with_profile(profile).for_kubernetes(cluster.raw("/version")["gitVersion"])
    groups, findings = admission.pods_accepted(cluster, run, site, site_known=known)
    yield from findings
    named = references.named_by(run.spec, site)
    whole = len(groups) == len(findings)
    broken = "a pod's template must be mended first"
    checks: dict[Check, Iterable[Finding]] = {
        Check.FIT: hardware.fit(cluster, groups) if whole else [Check.FIT.unknown(broken)],
        Check.QUOTA: quota.quotas(cluster, groups) if whole else [Check.QUOTA.unknown(broken)],
        Check.CLAIMS: volumes.claims(cluster, named, groups),
        Check.CONFIG: references.config(cluster, named),
    }
    yield from _all(checks)


def _all(checks: dict[Check, Iterable[Finding]]) -> Iterator[Finding]:
    for check, findings in checks.items():
        try:
            yield from findings
        except UserError as error:
            hidden = isinstance(error, KubectlError) and error.lacks_right
            yield check.unknown(str(error)) if hidden else check.problem(f"the check failed: {error}", "try again")
