"""A run's side services. They belong to its RayCluster, and so go whenever that does."""

from functools import reduce

from nrl_api import names
from nrl_api.schema.base import Json
from nrl_api.spec.pods import escape_for_kubelet
from nrl_api.spec.root import Spec
from nrl_api.spec.services import Service
from nrl_operator.manifests import disruption, gpus, identity, network, profile, scheduling
from nrl_operator.manifests.containers import CONTAINER_SECURITY, pull_secrets
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.merge import layer, merge
from nrl_operator.manifests.secret_masking import with_termination_messages


def host(owner: Owner, service: Service) -> str:
    return f"{owner.name[:30]}-{service.name}-{owner.pod_uid[:8]}"


def variables(owner: Owner, spec: Spec) -> list[Json]:
    return [{"name": s.variable, "value": f"http://{host(owner, s)}:{s.port}"} for s in spec.services or ()]


def pod_names(owner: Owner, spec: Spec) -> dict[str, Service]:
    return {f"{host(owner, each)}-{index}": each for each in spec.services or () for index in range(each.replicas)}


def kubernetes_service(owner: Owner, service: Service, cluster_uid: str) -> Json:
    selector = {names.UID_LABEL: owner.pod_uid, names.SERVICE_LABEL: service.name}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owner.metadata_under(cluster_uid, name=host(owner, service)),
        "spec": {"selector": selector, "ports": [{"port": service.port}]},
    }


def pod(owner: Owner, spec: Spec, site: Site, name: str, cluster_uid: str) -> Json:
    metadata = owner.metadata_under(cluster_uid, name=name)
    own = template(owner, spec, site, pod_names(owner, spec)[name])
    return {"apiVersion": "v1", "kind": "Pod", **merge(own, {"metadata": metadata})}


def template(owner: Owner, spec: Spec, site: Site, service: Service) -> Json:
    """It may run what a model wrote, so it gets none of the run's volumes, variables or identity."""
    port = {"port": service.port}
    check = {"httpGet": port | {"path": service.ready_path}} if service.ready_path else {"tcpSocket": port}
    container = {
        "name": names.SERVICE_ROLE,
        "image": service.image,
        "command": service.command and [escape_for_kubelet(word) for word in service.command],
        "env": [variable.for_container() for variable in service.env or ()],
        "ports": [{"containerPort": service.port}],
        "readinessProbe": check | {"periodSeconds": 2, "timeoutSeconds": 10, "failureThreshold": 5},
        "resources": {"requests": {"cpu": service.cpu or "250m"}, "limits": {"memory": service.memory}},
        "securityContext": CONTAINER_SECURITY,
    }
    own = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
        "priorityClassName": scheduling.pod_priority(spec, site.profile.scheduler),
        "securityContext": identity.security_context(site.profile),
        "containers": [merge({}, container)],
    }
    metadata = merge(network.OUTSIDE_THE_MESH, {"annotations": disruption.KEEP_NODE})
    base = {"metadata": metadata, "spec": own | pull_secrets(site.pull_secrets)}
    base = profile.placed(layer(merge({}, base), profile.for_any_pod(site.profile)), service)
    labels = owner.labels | {names.ROLE_LABEL: names.SERVICE_ROLE, names.SERVICE_LABEL: service.name}
    labels[names.EGRESS_LABEL] = "allowed" if service.allow_egress else "denied"
    layers = [profile.pod_template(service), {"metadata": {"labels": labels}}]
    layered = gpus.hidden_unless_requested(reduce(merge, layers, base))
    return disruption.with_dead_node_toleration(with_termination_messages(layered))
