"""The names under which runs appear in Kubernetes. Imports nothing, so that quick commands stay quick."""

GROUP = "nrl.dev"
VERSION = "v1alpha1"
KIND = "RLRun"
PLURAL = "rlruns"
API_VERSION = f"{GROUP}/{VERSION}"
RESOURCE = f"{PLURAL}.{GROUP}"
DIRECTORY_KIND = "RunDirectory"  # No resource: the plugin gives it to a run of which only the files are known.
PROFILE_KIND = "RLProfile"
PROFILE_PLURAL = "rlprofiles"
PROFILE_RESOURCE = f"{PROFILE_PLURAL}.{GROUP}"
NO_UID = "00000000-0000-0000-0000-000000000000"  # Stands for the UID of a run that has not been created.

RUN_LABEL = f"{GROUP}/run"
UID_LABEL = f"{GROUP}/uid"  # The run's UID, or its `status.podUid` if it took over another run's pods.
ROLE_LABEL = f"{GROUP}/role"
SEGMENT_LABEL = f"{GROUP}/segment"
SERVICE_LABEL = f"{GROUP}/service"
EGRESS_LABEL = f"{GROUP}/egress"  # On the pod of a service or a sandbox: `allowed` or `denied`.
ATTEMPT_LABEL = f"{GROUP}/attempt"  # The attempt that the object was made for. Later ones may reuse it.
SWEEP_LABEL = f"{GROUP}/sweep"  # Runs of a namespace with the same value are one sweep.
SLOT_LABEL = f"{GROUP}/slot"  # A sandbox pod's place in its pool, from 0.
ROW_IMAGE_ANNOTATION = f"{GROUP}/row-image"  # On a sandbox pod: the image that a row asked for, before any webhook.
SAVE_ANNOTATION = f"{GROUP}/checkpoint-request"  # Each new value asks for a checkpoint.
HAND_OVER_ANNOTATION = f"{GROUP}/hand-over"  # Asks a stopped or ended run to leave its pods to the next of its name.
CHECK_IMAGE_ANNOTATION = f"{GROUP}/check-image"  # The run only checks its image, and mounts no storage.
PRUNED_ANNOTATION = f"{GROUP}/pruned"  # `prune` has deleted the run's directory.
REPLACED_ANNOTATION = f"{GROUP}/replaced"  # The directories of the runs whose place this one took, between commas.

ENDED_PHASES = ("Succeeded", "Failed")
INACTIVE_PHASES = (*ENDED_PHASES, "Suspended")

ROLES = ("head", "trainer", "rollout", "rewards", "episodes", "auxiliary")
REPLACEABLE_ROLES = ("rollout", "rewards", "episodes")  # An attempt goes on when such a pod leaves or is lost.
NEEDED_ROLES = tuple(role for role in ROLES if role not in REPLACEABLE_ROLES)
SERVICE_ROLE = "service"
SANDBOX_ROLE = "sandbox"
GUEST_ROLES = (SERVICE_ROLE, SANDBOX_ROLE)  # Their pods are not Ray's, and may run what a model wrote.
SEGMENT_RESOURCE = "nrl-segment"  # A Ray resource, whose amount on a trainer pod is its segment's number, from 1.


def ray_resource(role: str) -> str:
    """Returns the custom Ray resource that a role's pods offer, one for each rank."""
    return f"nrl-{role}"
