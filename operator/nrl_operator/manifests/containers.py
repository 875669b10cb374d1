"""Names, ports and defaults that several kinds of pod share."""

from nrl_api.base import Json

RAY = "ray"
REPORTER = "reporter"
DASHBOARD_PORT = 8265
REPORTER_PORT = 8790
GPU = "nvidia.com/gpu"
POD_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "runAsGroup": 1000,
    "seccompProfile": {"type": "RuntimeDefault"},
}
CONTAINER_SECURITY = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def pull_secrets(secrets: list[str]) -> Json:
    return {"imagePullSecrets": [{"name": name} for name in secrets]} if secrets else {}
