"""Which profile a run has: the one in its status, or, until it starts or resumes, the cluster's."""

from dataclasses import dataclass

from nrl_api import rlprofile
from nrl_api.errors import UserError
from nrl_api.rlprofile import ProfileSpec
from nrl_api.schema.base import Json
from nrl_api.schema.validation import validate
from nrl_api.status import FrozenProfile, Status
from nrl_operator.kube.client import PROFILES, KubeClient


@dataclass(frozen=True)
class Choice:
    frozen: FrozenProfile | None
    problem: str | None = None  # Why the run cannot start.

    @property
    def spec(self) -> ProfileSpec:
        return ProfileSpec.model_validate(rlprofile.without_removed_fields(self.frozen.spec) if self.frozen else {})


async def choose(kube: KubeClient, namespace: str, spec: Json, status: Status) -> Choice:
    if is_settled(spec, status):
        return Choice(status.profile)
    return afresh(namespace, spec, status, await kube.get(PROFILES, "", spec.get("profile", rlprofile.DEFAULT)))


def is_settled(spec: Json, status: Status) -> bool:
    last = status.attempts[-1] if status.attempts else None
    goes_on = last and (not last.outcome or last.retry_at or spec.get("suspend"))
    return bool(goes_on or (status.phase and status.phase.ended))


def afresh(namespace: str, spec: Json, status: Status, found: Json | None) -> Choice:
    """A run's storage cannot change, also if it came from a profile."""
    name = spec.get("profile", rlprofile.DEFAULT)
    if not found and "profile" in spec:
        return Choice(status.profile, f"Waiting for the RLProfile {name} to exist; see kubectl get rlprofiles")
    stored = rlprofile.without_removed_fields(found["spec"]) if found else {}
    try:
        document = validate(ProfileSpec, stored, lambda _: "spec.").in_namespace(namespace).without_defaults()
    except UserError as error:
        return Choice(status.profile, f"Waiting for the RLProfile {name} to be mended: {error}")
    if status.profile and (storage := status.profile.spec.get("storage")):
        document["storage"] = storage
    return Choice(FrozenProfile(name=name, spec=document) if found or document else None)
