"""The pods and Services of `spec.services`. They belong to the run's RayCluster, and so go whenever that does."""

from nrl_api import names
from nrl_api.schema.base import Json
from nrl_api.spec.pods import escape_for_kubelet
from nrl_api.spec.root import Spec
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_api.spec.services import Service
from nrl_operator.manifests import disruption, environments, gpus, identity, network, profile, scheduling
from nrl_operator.manifests.containers import CONTAINER_SECURITY, pull_secrets
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.merge import layer, merge, without_nulls
from nrl_operator.manifests.secret_masking import with_termination_messages


def services_of(spec: Spec) -> list[Service]:
    """Returns all services whose pods the operator makes for the run."""
    return [*(spec.services or ()), *environments.services(spec)]


def host(owner: Owner, service: Service) -> str:
    """Returns the name under which the run's pods reach the service."""
    return f"{owner.name[:30]}-{service.name}-{owner.pod_uid[:8]}"


def variables(owner: Owner, spec: Spec) -> list[Json]:
    """Returns the variables that give the run's pods each service's URL."""
    return environments.variables(owner, spec) + [
        {"name": service.variable, "value": f"http://{host(owner, service)}:{service.port}"}
        for service in services_of(spec)
    ]


def pod_names(owner: Owner, spec: Spec) -> dict[str, Service]:
    """Returns the name of each pod that should exist, with its service."""
    return {
        f"{host(owner, service)}-{index}": service for service in services_of(spec) for index in range(service.replicas)
    }


def kubernetes_services(owner: Owner, spec: Spec, cluster_uid: str) -> list[Json]:
    return [kubernetes_service(owner, service, cluster_uid) for service in services_of(spec)]


def kubernetes_service(owner: Owner, service: Service, cluster_uid: str) -> Json:
    """Returns the Service in front of that service's pods."""
    selector = {names.UID_LABEL: owner.pod_uid, names.SERVICE_LABEL: service.name}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owner.metadata_under(cluster_uid, name=host(owner, service)),
        "spec": {"selector": selector, "ports": [{"port": service.port}]},
    }


def pod(owner: Owner, spec: Spec, site: Site, name: str, cluster_uid: str) -> Json:
    """Returns the pod with that name, which is one of `pod_names`."""
    metadata = owner.metadata_under(cluster_uid, name=name)
    pod_template = template(owner, spec, site, pod_names(owner, spec)[name])
    return {"apiVersion": "v1", "kind": "Pod", **merge(pod_template, {"metadata": metadata})}


def template(owner: Owner, spec: Spec, site: Site, service: Service) -> Json:
    """Returns a service's pod template."""
    service = environments.with_image(service, spec, site)
    pod_spec = {"terminationGracePeriodSeconds": 5, "containers": [_container(service)]}
    labels = {names.ROLE_LABEL: names.SERVICE_ROLE, names.SERVICE_LABEL: service.name}
    return guest_template(owner, spec, site, service, pod_spec, labels)


def guest_template(
    owner: Owner, spec: Spec, site: Site, guest: Service | SandboxPoolSpec, pod_spec: Json, labels: dict[str, str]
) -> Json:
    """Completes the template of a service's pod or a sandbox's.

    It may run what a model wrote, so it gets none of the run's volumes, variables or identity.
    """
    pod_spec = pod_spec | {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "priorityClassName": scheduling.pod_priority(spec, site.profile.scheduler),
        "securityContext": identity.security_context(site.profile),
    }
    metadata = merge(network.OUTSIDE_THE_MESH, {"annotations": disruption.DO_NOT_DISRUPT})
    labels = owner.labels | labels | {names.EGRESS_LABEL: "allowed" if guest.allow_egress else "denied"}

    layered = without_nulls({"metadata": metadata, "spec": pod_spec | pull_secrets(site.pull_secrets)})
    layered = layer(layered, profile.for_any_pod(site.profile))
    layered = profile.with_placement(layered, guest)
    layered = merge(layered, profile.pod_template(guest))
    layered = merge(layered, {"metadata": {"labels": labels}})
    layered = gpus.hidden_unless_requested(layered)
    layered = with_termination_messages(layered)
    return disruption.with_dead_node_toleration(layered)


def _container(service: Service) -> Json:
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
    return without_nulls(container)
