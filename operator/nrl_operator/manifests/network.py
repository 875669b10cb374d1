"""What pods need in a cluster with a service mesh, or with IPv6 addresses."""

from nrl_api.schema.base import Json

# The operator, Ray and NCCL connect to pods' own addresses, which a mesh with strict mTLS refuses.
OUTSIDE_THE_MESH: Json = {
    "labels": {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"},
    "annotations": {"linkerd.io/inject": "disabled"},
}

# Ray, vLLM and NCCL prefer an IPv4 address. On EKS a pod with IPv6 also has one, which other nodes cannot reach.
POD_IP_VARIABLE = "NRL_POD_IP"
_POD_IP = {"fieldRef": {"fieldPath": "status.podIP"}}
IPV6_VARIABLES: list[Json] = [
    {"name": POD_IP_VARIABLE, "valueFrom": _POD_IP},
    {"name": "VLLM_HOST_IP", "valueFrom": _POD_IP},
    {"name": "NCCL_SOCKET_FAMILY", "value": "AF_INET6"},
]
