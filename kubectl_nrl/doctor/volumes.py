"""Checks the namespace's claims, and those that a run mounts."""

from collections.abc import Iterator, Sequence

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.doctor import placement
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding, Verdict, nearest
from kubectl_nrl.doctor.pod_models import PodSet
from kubectl_nrl.doctor.references import ObjectReference

_SHARED = "ReadWriteMany"
_SHOWN = 10
_DEFAULT = "storageclass.kubernetes.io/is-default-class"


def storage(cluster: ClusterView) -> Iterator[Finding]:
    """Nothing here is a problem, since a run may use an object store."""
    if cluster.claims is None:
        yield Check.STORAGE.unknown("you may not list claims")
    else:
        claims = sorted(cluster.claims.values(), key=lambda claim: _SHARED not in _modes(claim))
        for claim in claims[:_SHOWN]:
            unready = _unready(cluster, claim, Check.STORAGE, _describe(claim))
            yield Check.STORAGE.warning(unready.message, unready.fix) if unready else Check.STORAGE.ok(_describe(claim))
        if claims[_SHOWN:]:
            yield Check.STORAGE.unknown(f"{len(claims) - _SHOWN} more claims; -f checks those of a run")
        if not claims or _SHARED not in _modes(claims[0]):
            message = f"{cluster.namespace} has no {_SHARED} claim, which a run on several nodes needs"
            yield Check.STORAGE.warning(message, "create one, or use an object store with spec.storage.uri")
    if cluster.storage_classes is None:
        yield Check.STORAGE.unknown("which storage classes there are: you may not list them")
        return
    classes = ", ".join(map(_describe_class, cluster.storage_classes.values()))
    yield Check.STORAGE.ok(f"storage classes: {classes or 'none, so volumes are made by hand'}")


def claims(cluster: ClusterView, references: Sequence[ObjectReference], groups: Sequence[PodSet]) -> Iterator[Finding]:
    for name in dict.fromkeys(each.name for each in references if each.kind == "claim"):
        field = ", ".join(each.field for each in references if (each.kind, each.name) == ("claim", name))
        if cluster.claims is None:
            yield Check.CLAIMS.unknown(f"{field}: whether there is a claim {name}: you may not list claims")
        elif claim := cluster.claims.get(name):
            subject = f"{field}: {_describe(claim)}"
            faults = [_unready(cluster, claim, Check.CLAIMS, subject), _unshared(cluster, claim, subject, groups)]
            yield from list(filter(None, faults)) or [Check.CLAIMS.ok(subject)]
        else:
            message = f"{field}: there is no claim {name} in {cluster.namespace}"
            yield Check.CLAIMS.problem(message, nearest(name, cluster.claims, "create it"))


def _modes(claim: Object) -> list[str]:
    return list(claim["spec"].get("accessModes", ()))


def _describe(claim: Object) -> str:
    spec = claim["spec"]
    status = claim.get("status", {})
    facts = [status.get("phase", "Pending"), status.get("capacity", {}).get("storage"), *_modes(claim)]
    facts.append(spec.get("storageClassName") and f"class {spec['storageClassName']}")
    return f"claim {claim['metadata']['name']} ({', '.join(filter(None, facts))})"


def _describe_class(storage_class: Object) -> str:
    metadata = storage_class["metadata"]
    default = ", default" if metadata.get("annotations", {}).get(_DEFAULT) == "true" else ""
    return f"{metadata['name']} ({storage_class['provisioner']}{default})"


def _unready(cluster: ClusterView, claim: Object, check: Check, subject: str) -> Finding | None:
    phase = claim.get("status", {}).get("phase")
    wanted = claim["spec"].get("storageClassName")
    see = f"see kubectl describe -n {cluster.namespace} pvc/{claim['metadata']['name']}"
    if "deletionTimestamp" in claim["metadata"]:
        return check.problem(f"{subject} is being deleted", "use another")
    if claim["spec"].get("volumeMode") == "Block":
        return check.problem(f"{subject} is a block device", "use one with volumeMode: Filesystem")
    if phase == "Bound":
        return None
    if phase == "Lost" or not wanted:
        return check.problem(f"{subject} has no volume", see)
    if cluster.storage_classes is None:
        return check.warning(f"{subject} has no volume yet, which is right only if its class waits for a pod", see)
    if wanted not in cluster.storage_classes:
        fix = nearest(wanted, cluster.storage_classes, "create the class")
        return check.problem(f"{subject} names a storage class that does not exist", fix)
    waits = cluster.storage_classes[wanted].get("volumeBindingMode") == "WaitForFirstConsumer"
    return None if waits else check.warning(f"{subject} has no volume yet", see)


def _unshared(cluster: ClusterView, claim: Object, subject: str, groups: Sequence[PodSet]) -> Finding | None:
    name = claim["metadata"]["name"]
    modes = _modes(claim)
    uses = {
        group.role: volume.persistent_volume_claim
        for group in groups
        for volume in group.pod.volumes
        if volume.persistent_volume_claim and volume.persistent_volume_claim.claim_name == name
    }
    users = [group for group in groups if group.role in uses]
    fix = f"use a {_SHARED} claim"
    pods = sum(group.replicas for group in users)
    if _SHARED in modes or ("ReadOnlyMany" in modes and all(use.read_only for use in uses.values())):
        return None
    if modes == ["ReadOnlyMany"]:
        return Check.CLAIMS.problem(f"{subject} is mounted for writing", f"mount it with readOnly, or {fix}")
    if pods < 2:
        return None
    if "ReadWriteOncePod" in modes:
        return Check.CLAIMS.problem(f"{subject} serves one pod, but {pods} mount it", fix)
    verdict = Verdict.WARNING
    how = "may land on several"
    if cluster.nodes is not None:
        homes = [node for node in cluster.nodes if any(placement.fits(group.pod, node) for group in users)]
        if len(homes) < 2 and not cluster.grows:
            return None
        if placement.fit_together(users, homes) and not any(placement.fit_together(users, [each]) for each in homes):
            verdict = Verdict.PROBLEM
            how = "need several"
    return Check.CLAIMS.finding(verdict, f"{subject} serves one node, but its {pods} pods {how}", fix)
