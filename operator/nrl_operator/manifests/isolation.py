"""The NetworkPolicies that keep others out of a run's pods, and keep its services in."""

import hashlib
import json

from nrl_api import names
from nrl_api.schema.base import Json
from nrl_operator.manifests.containers import DASHBOARD_PORT, REPORTER_PORT
from nrl_operator.manifests.inputs import Owner, Peers


def network_policy(owner: Owner, peers: Peers) -> Json:
    own = {"matchLabels": {names.UID_LABEL: owner.pod_uid}}
    # A service may run what a model wrote, so it only answers.
    callers = own | {
        "matchExpressions": [{"key": names.ROLE_LABEL, "operator": "NotIn", "values": [names.SERVICE_ROLE]}]
    }
    others = [([peers.operator], (DASHBOARD_PORT, REPORTER_PORT)), (peers.prometheus, (REPORTER_PORT,))]
    rules = [
        {"from": [{"podSelector": callers}]},
        # A rule without peers would let everyone in.
        *(
            {"from": who, "ports": [{"protocol": "TCP", "port": port} for port in ports]}
            for who, ports in others
            if who
        ),
    ]
    return _policy(owner, {"podSelector": own, "policyTypes": ["Ingress"], "ingress": rules})


def egress_policy(owner: Owner) -> Json:
    """Denies the run's services all outgoing connections. It goes by a label, so it outlasts a change of the spec."""
    denied = {"matchLabels": {names.UID_LABEL: owner.pod_uid, names.EGRESS_LABEL: "denied"}}
    return _policy(owner, {"podSelector": denied, "policyTypes": ["Egress"]})


def _policy(owner: Owner, spec: Json) -> Json:
    """Names a policy after its content, since the operator can create policies but not change them."""
    digest = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:8]
    metadata = owner.metadata(name=f"{owner.own_name}-{digest}")
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}
