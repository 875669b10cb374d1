"""The NetworkPolicies that keep strangers out of a run's pods, and keep its services and sandboxes in."""

import hashlib
import json

from nrl_api import names
from nrl_api.protocol.sandbox_pods import AGENT_PORT, PROBE_PORT
from nrl_api.schema.base import Json
from nrl_operator.manifests.containers import DASHBOARD_PORT, REPORTER_PORT
from nrl_operator.manifests.inputs import Owner, Peers


def ingress_policy(owner: Owner, peers: Peers) -> Json:
    """Lets in the run's own pods, the operator and Prometheus, and nobody else."""
    rules: list[Json] = [
        # Services and sandboxes may run what a model wrote, so they only answer.
        {"from": [{"podSelector": _run_pods(owner, "NotIn", *names.GUEST_ROLES)}]},
        {"from": [peers.operator], "ports": [_tcp(DASHBOARD_PORT), _tcp(REPORTER_PORT)]},
    ]
    if peers.prometheus:  # A rule without peers would let everyone in.
        rules.append({"from": peers.prometheus, "ports": [_tcp(REPORTER_PORT)]})
    return _ingress(owner, _run_pods(owner, "NotIn", names.SANDBOX_ROLE), rules)


def sandbox_policies(owner: Owner) -> list[Json]:
    """Lets only the run's Ray pods into its sandboxes, and opens the head's port for the test of their isolation."""
    sandboxes = _run_pods(owner, "In", names.SANDBOX_ROLE)
    from_ray = {"from": [{"podSelector": _run_pods(owner, "In", *names.ROLES)}], "ports": [_tcp(AGENT_PORT)]}
    from_sandboxes = {"from": [{"podSelector": sandboxes}], "ports": [_tcp(PROBE_PORT)]}
    return [_ingress(owner, sandboxes, [from_ray]), _ingress(owner, _run_pods(owner, "In", "head"), [from_sandboxes])]


def egress_policy(owner: Owner) -> Json:
    """Denies services and sandboxes all outgoing connections. It goes by a label, so it outlasts a new spec."""
    denied = {"matchLabels": {names.UID_LABEL: owner.pod_uid, names.EGRESS_LABEL: "denied"}}
    return _policy(owner, {"podSelector": denied, "policyTypes": ["Egress"]})


def _run_pods(owner: Owner, operator: str, *roles: str) -> Json:
    """Returns a selector for the run's pods whose role is `In` or `NotIn` those roles."""
    by_role = {"key": names.ROLE_LABEL, "operator": operator, "values": list(roles)}
    return {"matchLabels": {names.UID_LABEL: owner.pod_uid}, "matchExpressions": [by_role]}


def _ingress(owner: Owner, selector: Json, rules: list[Json]) -> Json:
    return _policy(owner, {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": rules})


def _tcp(port: int) -> Json:
    return {"protocol": "TCP", "port": port}


def _policy(owner: Owner, spec: Json) -> Json:
    """Names a policy after its content, since the operator can create policies but not change them."""
    digest = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:8]
    metadata = owner.metadata(name=f"{owner.unique_name}-{digest}")
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}
