"""Checks that the cluster enforces NetworkPolicies. Kubernetes accepts them either way, so only a trial can tell.

Two small pods listen, and a policy isolates one of them. Each then tries to connect to the other. All three objects
belong to a suspended probe run, and are deleted with it.
"""

import time
from collections.abc import Iterator

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object
from kubectl_nrl.doctor import installation, probe
from kubectl_nrl.doctor.cluster_view import REQUEST_SECONDS, ClusterView
from kubectl_nrl.doctor.finding import Check, Finding
from nrl_api import names
from nrl_operator.manifests.containers import CONTAINER_SECURITY, NON_ROOT, pull_secrets
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.policy.pod_state import PodState

DEFAULT_SECONDS = 60
_SETTLE_SECONDS = 15  # A network plugin may learn of a pod some time after it has started.
_PORT = 8080
_RIGHTS = (("create", "networkpolicies.networking.k8s.io"), ("create", "pods"), ("create", "pods/exec"))
_LISTEN_SCRIPT = f"""
import socket
server = socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET)
server.bind(("", {_PORT}))
server.listen()
while True:
    server.accept()[0].close()
"""
_CONNECT_SCRIPT = f"""
import socket, sys
try:
    socket.create_connection((sys.argv[1], {_PORT}), timeout=2).close()
    print("connected")
except OSError:
    print("blocked")
"""
_CONSEQUENCE = "so only the token guards a run's pods, services can reach anything, and sandboxes are refused"


def check_policies(cluster: ClusterView, seconds: int) -> Iterator[Finding]:
    """Checks that the chart makes NetworkPolicies and that the cluster enforces them."""
    operator = installation.find_operator(cluster)
    if not operator or not operator.site or names.API_VERSION not in cluster.apis:
        yield _cannot_tell("the operator's Deployment is not seen")
    elif not operator.site.network_policy:
        yield Check.NETWORK.warning(f"the chart makes no NetworkPolicies, {_CONSEQUENCE}", "set networkPolicy.enabled")
    elif not all(cluster.can_i(verb, resource) for verb, resource in _RIGHTS) or not probe.is_allowed(cluster):
        yield _cannot_tell("you may not create one, and pods to try it")
    else:
        yield _probe(cluster.kubectl, operator.site, seconds)


def _probe(kubectl: Kubectl, site: Site, seconds: int) -> Finding:
    try:
        with probe.temporary_run(kubectl, probe.suspended_run_document()) as updates:
            owner = Owner.of(next(updates))
            isolated_name = f"{owner.name}-shut"
            open_name = f"{owner.name}-open"
            documents = [_policy(owner, isolated_name), _pod(owner, site, isolated_name), _pod(owner, site, open_name)]
            for document in documents:
                kubectl("create", "--filename=-", body=document, seconds=REQUEST_SECONDS)
            return _try_connections(kubectl, isolated_name, open_name, seconds)
    except KubectlError as error:
        return _cannot_tell(str(error))


def _try_connections(kubectl: Kubectl, isolated_name: str, open_name: str, seconds: int) -> Finding:
    deadline = time.monotonic() + seconds
    isolated_pod = _wait_until_ready(kubectl, isolated_name, deadline)
    open_pod = _wait_until_ready(kubectl, open_name, deadline)
    for pod in (isolated_pod, open_pod):
        if not pod.ready:
            reason = pod.problem or f"it did not start in {seconds} s"
            return _cannot_tell(f"the pod {pod.name}: {reason}")

    deadline = time.monotonic() + min(seconds, _SETTLE_SECONDS)
    while _connects(kubectl, open_pod, isolated_pod):
        if time.monotonic() > deadline:
            fix = "turn enforcement on in the cluster's network plugin"
            return Check.NETWORK.warning(f"the cluster does not enforce NetworkPolicies, {_CONSEQUENCE}", fix)
        time.sleep(1)
    if not _connects(kubectl, isolated_pod, open_pod):
        return Check.NETWORK.unknown("whether a run's own policy counts: pods here reach no other pod even without it")
    return Check.NETWORK.ok("the cluster enforces NetworkPolicies")


def _cannot_tell(reason: str) -> Finding:
    return Check.NETWORK.unknown(f"whether NetworkPolicies are enforced: {reason}")


def _metadata(owner: Owner, name: str) -> Object:
    """Returns metadata without the run's labels, or the operator would wait for the pods as for the run's own."""
    return owner.metadata(name=name) | {"labels": {f"{names.GROUP}/probe": name}}


def _policy(owner: Owner, name: str) -> Object:
    """Returns a NetworkPolicy that lets nothing into the pod of that name."""
    metadata = _metadata(owner, name)
    spec = {"podSelector": {"matchLabels": metadata["labels"]}, "policyTypes": ["Ingress"]}
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}


def _pod(owner: Owner, site: Site, name: str) -> Object:
    container = {
        "name": "probe",
        "image": site.operator_image,
        "command": ["python", "-c", _LISTEN_SCRIPT],
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"memory": "64Mi"}},
        "securityContext": CONTAINER_SECURITY,
        "readinessProbe": {"tcpSocket": {"port": _PORT}, "periodSeconds": 1},
    }
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": 600,  # In case this process is killed.
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "securityContext": NON_ROOT,
        **pull_secrets(site.pull_secrets),
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": _metadata(owner, name), "spec": spec}


def _wait_until_ready(kubectl: Kubectl, name: str, deadline: float) -> PodState:
    """Returns the pod once it is ready, or as it is at the deadline."""
    while True:
        pod = PodState.of(kubectl.json("get", "pod", name, seconds=REQUEST_SECONDS))
        if pod.ready or pod.gone or time.monotonic() > deadline:
            return pod
        time.sleep(0.5)


def _connects(kubectl: Kubectl, source: PodState, target: PodState) -> bool:
    command = ("python", "-c", _CONNECT_SCRIPT, target.ip or "")
    return kubectl("exec", source.name, "--", *command, seconds=REQUEST_SECONDS).strip() == b"connected"
