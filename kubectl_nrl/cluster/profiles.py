"""Reads RLProfiles, from a cluster or from a file."""

from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError
from kubectl_nrl.manifest import reading
from nrl_api import names
from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.rlprofile import DEFAULT, ProfileSpec, RLProfile, without_removed_fields
from nrl_api.schema.validation import validate

_SECONDS = 60


def from_file(file: str) -> RLProfile:
    draft = reading.read(None if file == "-" else Path(file), names.PROFILE_KIND)
    return validate(RLProfile, draft.plain(), lambda place: f"{draft.at(*place).origin.where}: ")


def from_cluster(kubectl: Kubectl, name: str | None) -> ProfileSpec | None:
    """The named one, which must exist, or else the default, which need not. None if the user may not look."""
    try:
        found = kubectl.json("get", "--ignore-not-found", names.PROFILE_RESOURCE, name or DEFAULT, seconds=_SECONDS)
        if name and not found:
            others = [each["metadata"]["name"] for each in kubectl.json("get", names.PROFILE_RESOURCE)["items"]]
            hint = suggestion(name, others) if others else "the cluster has none"
            raise UserError(one_line(f"spec.profile: there is no RLProfile {name}; {hint}", 300))
    except KubectlError as error:
        if error.lacks_right:
            return None
        raise
    stored = without_removed_fields(found.get("spec", {}))
    return validate(ProfileSpec, stored, lambda _: f"the RLProfile {name or DEFAULT}: spec.")
