"""Reads RLProfiles, from a cluster or from a file."""

from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError
from kubectl_nrl.manifest import reading
from nrl_api import names
from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.rlprofile import DEFAULT, ProfileSpec, RLProfile, without_removed_fields
from nrl_api.schema.validation import validate

_TIMEOUT_SECONDS = 60


def from_file(file: str) -> RLProfile:
    """Reads a profile from a file, or from standard input if `file` is `-`."""
    root = reading.read(None if file == "-" else Path(file), names.PROFILE_KIND)
    return validate(RLProfile, root.plain(), root.error_prefix)


def from_cluster(kubectl: Kubectl, name: str | None) -> ProfileSpec | None:
    """Reads the named profile, which must exist, or else the default one, which need not.

    Returns None if the user may not read profiles.
    """
    try:
        profile = kubectl.json(
            "get", "--ignore-not-found", names.PROFILE_RESOURCE, name or DEFAULT, seconds=_TIMEOUT_SECONDS
        )
        if name and not profile:
            existing = kubectl.list_names(names.PROFILE_RESOURCE)
            hint = suggestion(name, existing) if existing else "the cluster has none"
            raise UserError(one_line(f"spec.profile: there is no RLProfile {name}; {hint}", 300))
    except KubectlError as error:
        if error.lacks_right:
            return None
        raise
    spec = without_removed_fields(profile.get("spec", {}))
    return validate(ProfileSpec, spec, lambda _: f"the RLProfile {name or DEFAULT}: spec.")
