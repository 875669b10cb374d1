"""Recognises a run that Flux or Argo CD applied. Either would create it again if it were deleted."""

from nrl_api.schema.base import Json

_TOOL_BY_KEY = {
    "kustomize.toolkit.fluxcd.io/name": "Flux",
    "helm.toolkit.fluxcd.io/name": "Flux",
    "argocd.argoproj.io/tracking-id": "Argo CD",
    "argocd.argoproj.io/instance": "Argo CD",
}


def applied_by(metadata: Json) -> str | None:
    """Returns the name of the tool whose label or annotation the run has."""
    keys = {*metadata.get("labels", {}), *metadata.get("annotations", {})}
    return next((tool for key, tool in _TOOL_BY_KEY.items() if key in keys), None)
