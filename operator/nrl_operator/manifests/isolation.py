"""The NetworkPolicies that keep strangers out of a run's pods, and keep its services in."""

import hashlib
import json

from nrl_api import names
from nrl_api.schema.base import Json
from nrl_operator.manifests.containers import DASHBOARD_PORT, REPORTER_PORT
from nrl_operator.manifests.inputs import Owner, Peers


def ingress_policy(owner: Owner, peers: Peers) -> Json:
    """Lets in the run's own pods, the operator and Prometheus, and nobody else."""
    run_pods = {"matchLabels": {names.UID_LABEL: owner.pod_uid}}
    # A service may run what a model wrote, so it only answers.
    not_a_service = {"key": names.ROLE_LABEL, "operator": "NotIn", "values": [names.SERVICE_ROLE]}
    rules: list[Json] = [
        {"from": [{"podSelector": run_pods | {"matchExpressions": [not_a_service]}}]},
        {"from": [peers.operator], "ports": [_tcp(DASHBOARD_PORT), _tcp(REPORTER_PORT)]},
    ]
    if peers.prometheus:  # A rule without peers would let everyone in.
        rules.append({"from": peers.prometheus, "ports": [_tcp(REPORTER_PORT)]})
    return _policy(owner, {"podSelector": run_pods, "policyTypes": ["Ingress"], "ingress": rules})


def egress_policy(owner: Owner) -> Json:
    """Denies the run's services all outgoing connections. It goes by a label, so it outlasts a change of the spec."""
    denied = {"matchLabels": {names.UID_LABEL: owner.pod_uid, names.EGRESS_LABEL: "denied"}}
    return _policy(owner, {"podSelector": denied, "policyTypes": ["Egress"]})


def _tcp(port: int) -> Json:
    return {"protocol": "TCP", "port": port}


def _policy(owner: Owner, spec: Json) -> Json:
    """Names a policy after its content, since the operator can create policies but not change them."""
    digest = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:8]
    metadata = owner.metadata(name=f"{owner.unique_name}-{digest}")
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}
