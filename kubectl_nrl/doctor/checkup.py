"""Runs every check of the cluster and of a run. A check that fails does not stop the others."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from kubectl_nrl.doctor import admission, hardware, installation, probe, quota, references, rights, volumes
from kubectl_nrl.doctor.cluster import Cluster
from kubectl_nrl.doctor.finding import Check, Finding
from kubectl_nrl.kubectl import Kubectl, KubectlError
from kubectl_nrl.manifest import load
from kubectl_nrl.needs import cluster_obstacles
from nrl_api.errors import UserError
from nrl_api.rlrun import RLRun
from nrl_operator.manifests.inputs import Site


def checkup(kubectl: Kubectl, file: str | None, settings: Sequence[str] | None, seconds: int | None) -> list[Finding]:
    run, mistakes = None, []
    try:
        if file is not None:
            manifest = load(file, settings)
            run, mistakes = manifest.run, list(map(Check.MANIFEST.problem, cluster_obstacles(manifest)))
        kubectl = in_namespace_of(run, kubectl)
    except UserError as error:
        run, mistakes = None, [Check.MANIFEST.problem(problem) for problem in error.problems]
    try:
        cluster = Cluster(kubectl)
    except UserError as error:
        return [Check.CLUSTER.problem(str(error)), *mistakes]
    checks: dict[Check, Iterable[Finding]] = {
        Check.CLUSTER: installation.server(cluster),
        Check.CRD: installation.crd(cluster),
        Check.OPERATOR: installation.operator(cluster, seconds or probe.OPERATOR_SECONDS),
        Check.KUBERAY: installation.kuberay(cluster),
        Check.RIGHTS: rights.rights(cluster),
        Check.STORAGE: volumes.storage(cluster),
        Check.GPUS: hardware.gpus(cluster),
        Check.MANIFEST: chain(mistakes, admission.run_accepted(cluster, run) if run else ()),
        Check.PODS: _pods(cluster, run) if run else (),
    }
    return list(_all(checks))


def in_namespace_of(run: RLRun | None, kubectl: Kubectl) -> Kubectl:
    if not run or not run.metadata.namespace:
        return kubectl
    if kubectl.namespace not in (None, run.metadata.namespace):
        raise UserError(
            f"metadata.namespace is {run.metadata.namespace}, but -n says {kubectl.namespace}; leave one out"
        )
    return replace(kubectl, namespace=run.metadata.namespace)


def _pods(cluster: Cluster, run: RLRun) -> Iterator[Finding]:
    operator = installation.find_operator(cluster)
    if not (site := operator.site if operator else None):
        yield Check.PODS.unknown("what the chart's values add to pods; the checks below assume its defaults")
    groups, findings = admission.pods_accepted(cluster, run, site)
    yield from findings
    named, whole = references.named_by(run.spec, site or Site()), len(groups) == len(findings)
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
