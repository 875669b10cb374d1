"""Checks the namespace's PersistentVolumeClaims, and those that a run mounts."""

from collections.abc import Iterator, Sequence

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.doctor import placement
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding, suggest_name
from kubectl_nrl.doctor.pod_models import PodSet
from kubectl_nrl.doctor.references import ObjectReference

_READ_WRITE_MANY = "ReadWriteMany"
_MAX_CLAIMS_SHOWN = 10
_DEFAULT_CLASS_ANNOTATION = "storageclass.kubernetes.io/is-default-class"


def check_storage(cluster: ClusterView) -> Iterator[Finding]:
    """Lists the namespace's claims and the storage classes. None is a problem, since a run may use an object store."""
    yield from _list_claims(cluster)
    if cluster.storage_classes is None:
        yield Check.STORAGE.unknown("which storage classes there are: you may not list them")
        return
    classes = ", ".join(map(_describe_class, cluster.storage_classes.values()))
    yield Check.STORAGE.ok(f"storage classes: {classes or 'none, so volumes are made by hand'}")


def _list_claims(cluster: ClusterView) -> Iterator[Finding]:
    if cluster.claims is None:
        yield Check.STORAGE.unknown("you may not list claims")
        return
    claims = sorted(cluster.claims.values(), key=_is_shared, reverse=True)
    for claim in claims[:_MAX_CLAIMS_SHOWN]:
        subject = _describe_claim(claim)
        if finding := _binding_problem(cluster, claim, Check.STORAGE, subject):
            yield Check.STORAGE.warning(finding.message, finding.fix)
        else:
            yield Check.STORAGE.ok(subject)
    if len(claims) > _MAX_CLAIMS_SHOWN:
        yield Check.STORAGE.unknown(f"{len(claims) - _MAX_CLAIMS_SHOWN} more claims; -f checks those of a run")
    if not any(map(_is_shared, claims)):
        message = f"{cluster.namespace} has no {_READ_WRITE_MANY} claim, which a run on several nodes needs"
        yield Check.STORAGE.warning(message, "create one, or use an object store with spec.storage.uri")


def check_claims(
    cluster: ClusterView, references: Sequence[ObjectReference], pod_sets: Sequence[PodSet]
) -> Iterator[Finding]:
    """Checks that each claim of a run exists, has a volume, and can be mounted by all the pods that use it."""
    fields_by_claim: dict[str, list[str]] = {}
    for reference in references:
        if reference.kind == "claim":
            fields_by_claim.setdefault(reference.name, []).append(reference.field)

    for name, field_paths in fields_by_claim.items():
        fields = ", ".join(field_paths)
        if cluster.claims is None:
            yield Check.CLAIMS.unknown(f"{fields}: whether there is a claim {name}: you may not list claims")
        elif claim := cluster.claims.get(name):
            subject = f"{fields}: {_describe_claim(claim)}"
            binding_problem = _binding_problem(cluster, claim, Check.CLAIMS, subject)
            access_problem = _access_mode_problem(cluster, claim, subject, pod_sets)
            findings = [finding for finding in (binding_problem, access_problem) if finding]
            yield from findings or [Check.CLAIMS.ok(subject)]
        else:
            message = f"{fields}: there is no claim {name} in {cluster.namespace}"
            yield Check.CLAIMS.problem(message, suggest_name(name, cluster.claims, "create it"))


def _access_modes(claim: Object) -> list[str]:
    return list(claim["spec"].get("accessModes", ()))


def _is_shared(claim: Object) -> bool:
    return _READ_WRITE_MANY in _access_modes(claim)


def _describe_claim(claim: Object) -> str:
    status = claim.get("status", {})
    facts = [status.get("phase", "Pending"), status.get("capacity", {}).get("storage"), *_access_modes(claim)]
    if class_name := claim["spec"].get("storageClassName"):
        facts.append(f"class {class_name}")
    return f"claim {claim['metadata']['name']} ({', '.join(filter(None, facts))})"


def _describe_class(storage_class: Object) -> str:
    metadata = storage_class["metadata"]
    default = ", default" if metadata.get("annotations", {}).get(_DEFAULT_CLASS_ANNOTATION) == "true" else ""
    return f"{metadata['name']} ({storage_class['provisioner']}{default})"


def _binding_problem(cluster: ClusterView, claim: Object, check: Check, subject: str) -> Finding | None:
    """Returns why the claim has no usable volume, or None if it has one or will get one with its first pod."""
    phase = claim.get("status", {}).get("phase")
    class_name = claim["spec"].get("storageClassName")
    describe = f"see kubectl describe -n {cluster.namespace} pvc/{claim['metadata']['name']}"
    if "deletionTimestamp" in claim["metadata"]:
        return check.problem(f"{subject} is being deleted", "use another")
    if claim["spec"].get("volumeMode") == "Block":
        return check.problem(f"{subject} is a block device", "use one with volumeMode: Filesystem")
    if phase == "Bound":
        return None
    if phase == "Lost" or not class_name:
        return check.problem(f"{subject} has no volume", describe)
    if cluster.storage_classes is None:
        return check.warning(f"{subject} has no volume yet, which is right only if its class waits for a pod", describe)
    if class_name not in cluster.storage_classes:
        fix = suggest_name(class_name, cluster.storage_classes, "create the class")
        return check.problem(f"{subject} names a storage class that does not exist", fix)
    if cluster.storage_classes[class_name].get("volumeBindingMode") == "WaitForFirstConsumer":
        return None
    return check.warning(f"{subject} has no volume yet", describe)


def _access_mode_problem(
    cluster: ClusterView, claim: Object, subject: str, pod_sets: Sequence[PodSet]
) -> Finding | None:
    """Returns why the claim's access modes do not suit the pods that mount it, or None if they do."""
    sources_by_role = {}
    for pod_set in pod_sets:
        for volume in pod_set.pod.volumes:
            source = volume.persistent_volume_claim
            if source and source.claim_name == claim["metadata"]["name"]:
                sources_by_role[pod_set.role] = source
    mounting_sets = [pod_set for pod_set in pod_sets if pod_set.role in sources_by_role]
    pod_count = sum(pod_set.replicas for pod_set in mounting_sets)
    only_read = all(source.read_only for source in sources_by_role.values())
    modes = _access_modes(claim)
    fix = f"use a {_READ_WRITE_MANY} claim"

    if _READ_WRITE_MANY in modes or ("ReadOnlyMany" in modes and only_read):
        return None
    if modes == ["ReadOnlyMany"]:
        return Check.CLAIMS.problem(f"{subject} is mounted for writing", f"mount it with readOnly, or {fix}")
    if pod_count < 2:
        return None
    if "ReadWriteOncePod" in modes:
        return Check.CLAIMS.problem(f"{subject} serves one pod, but {pod_count} mount it", fix)

    opening = f"{subject} serves one node, but its {pod_count} pods"
    if cluster.nodes is not None:
        nodes = [node for node in cluster.nodes if any(placement.fits(pod_set.pod, node) for pod_set in mounting_sets)]
        if len(nodes) < 2 and not cluster.has_autoscaler:
            return None
        fit_one_node = any(placement.fit_together(mounting_sets, [node]) for node in nodes)
        if not fit_one_node and placement.fit_together(mounting_sets, nodes):
            return Check.CLAIMS.problem(f"{opening} need several", fix)
    return Check.CLAIMS.warning(f"{opening} may land on several", fix)
