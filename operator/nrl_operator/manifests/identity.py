"""Who a pod runs as, on its node and towards a cloud."""

from nrl_api.rlprofile import ProfileSpec
from nrl_api.schema import object_stores
from nrl_api.schema.base import Json
from nrl_api.spec.recovery import Storage
from nrl_operator.manifests.containers import NON_ROOT, POD_SECURITY

# It applies only with an fsGroup, which a user may ask for and OpenShift adds. It spares later pods the walk.
_CHANGE_OWNERS_ONCE = {"fsGroupChangePolicy": "OnRootMismatch"}


def security_context(profile: ProfileSpec) -> Json:
    """Returns the default for a pod. It has no fsGroup, for which the kubelet would change the files of a claim."""
    if profile.assigned_user:
        return NON_ROOT | _CHANGE_OWNERS_ONCE
    # A container that a template gives another primary group must still share files with the other_fields.
    group = profile.user.gid if profile.user else POD_SECURITY["runAsGroup"]
    return POD_SECURITY | _CHANGE_OWNERS_ONCE | {"supplementalGroups": [group]}


def without_fs_group(context: Json) -> Json:
    """Keeps the access that an fsGroup gives, without changing any file's owner."""
    if "fsGroup" not in context:
        return context
    groups = [*context.get("supplementalGroups", ()), context["fsGroup"]]
    other_fields = {field: value for field, value in context.items() if field != "fsGroup"}
    return other_fields | {"supplementalGroups": list(dict.fromkeys(groups))}


def cloud_labels(storage: Storage | None) -> dict[str, str]:
    """Returns the labels for workload identity. AKS needs one; GKE and EKS go by the service account alone."""
    on_azure = storage and object_stores.scheme_of(storage.root) == "az"
    return {"azure.workload.identity/use": "true"} if on_azure else {}
