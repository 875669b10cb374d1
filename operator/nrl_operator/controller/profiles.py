"""Which profile a run has: the copy in its status, or, until it starts or resumes, the cluster's RLProfile."""

from dataclasses import dataclass

from nrl_api import rlprofile
from nrl_api.errors import UserError
from nrl_api.rlprofile import ProfileSpec
from nrl_api.schema.base import Json
from nrl_api.schema.validation import validate
from nrl_api.status import FrozenProfile, Status
from nrl_operator.kube.client import PROFILES, KubeClient
from nrl_operator.policy.stages import AttemptStage, stage_of


@dataclass(frozen=True)
class ProfileChoice:
    """The profile that a run is to use."""

    frozen: FrozenProfile | None  # The copy for its status.
    problem: str | None = None  # Why the run cannot start.

    @property
    def spec(self) -> ProfileSpec:
        return ProfileSpec.model_validate(rlprofile.without_removed_fields(self.frozen.spec) if self.frozen else {})


async def choose(kube: KubeClient, namespace: str, spec: Json, status: Status) -> ProfileChoice:
    """Returns the run's profile, reading the RLProfile only if the run is about to start or resume."""
    if is_frozen(spec, status):
        return ProfileChoice(status.profile)
    profile = await kube.get(PROFILES, "", spec.get("profile", rlprofile.DEFAULT))
    return freeze(namespace, spec, status, profile)


def is_frozen(spec: Json, status: Status) -> bool:
    """Whether the run keeps to the copy in its status, whatever becomes of the RLProfile."""
    if status.phase and status.phase.ended:
        return True
    if not status.attempts:
        return False
    return stage_of(status.attempts[-1]) is not AttemptStage.ENDED or bool(spec.get("suspend"))


def freeze(namespace: str, spec: Json, status: Status, profile: Json | None) -> ProfileChoice:
    """Makes a new copy of the RLProfile. `profile` is None if it does not exist."""
    name = spec.get("profile", rlprofile.DEFAULT)
    if not profile and "profile" in spec:
        return ProfileChoice(status.profile, f"Waiting for the RLProfile {name} to exist; see kubectl get rlprofiles")
    stored = rlprofile.without_removed_fields(profile["spec"]) if profile else {}
    try:
        document = validate(ProfileSpec, stored, lambda _: "spec.").in_namespace(namespace).without_defaults()
    except UserError as error:
        return ProfileChoice(status.profile, f"Waiting for the RLProfile {name} to be mended: {error}")
    # A run's storage cannot change, even if it came from a profile.
    if status.profile and (storage := status.profile.spec.get("storage")):
        document["storage"] = storage
    return ProfileChoice(FrozenProfile(name=name, spec=document) if profile or document else None)
