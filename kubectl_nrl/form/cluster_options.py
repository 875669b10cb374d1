"""What the cluster has, for a form to offer."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.form.fields import FormField
from kubectl_nrl.launch.local_paths import cluster_errors
from kubectl_nrl.manifest.loading import Manifest
from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.rlprofile import DEFAULT, ProfileSpec
from nrl_api.schema.validation import Fault

_KUEUE = "kueue.x-k8s.io"


@dataclass(frozen=True)
class ClusterOptions:
    namespace: str
    by_key: dict[str, list[str]]  # By the last part of a field's path. Empty where the user may not look.
    profiles: dict[str, Object] | None  # Their specs.

    @classmethod
    def of(cls, kubectl: Kubectl) -> "ClusterOptions":
        cluster = ClusterView(kubectl)
        if names.API_VERSION not in cluster.apis:
            raise UserError("this cluster has no RLRun resource; install nrl's Helm chart, or choose a --context")
        has_kueue = cluster.has_api_group(_KUEUE)
        profiles = cluster.items_by_name(names.PROFILE_RESOURCE)
        labels = cluster.gpu_type_labels
        types = {node.labels[label] for node in cluster.nodes or () for label in labels if label in node.labels}
        by_key = {
            "gpuType": sorted(types),
            "claimName": sorted(cluster.claims or ()),
            "queue": sorted(cluster.items_by_name(f"localqueues.{_KUEUE}") or ()) if has_kueue else [],
            "profile": sorted(profiles or ()),
        }
        return cls(cluster.namespace, by_key, profiles and {name: each["spec"] for name, each in profiles.items()})

    def obstacles(self, manifest: Manifest) -> list[Fault]:
        """Why `launch` would refuse a valid run here. None are known if its profile cannot be read."""
        run = manifest.run
        with suppress(ValidationError):  # A newer nrl may have written the profile.
            if self.profiles is not None:
                profile = ProfileSpec.model_validate(self.profiles.get(run.spec.profile or DEFAULT, {}))
                filled = run.model_copy(update={"spec": profile.fill(run.spec)})
                return list(map(_fault, cluster_errors(replace(manifest, run=filled))))
        return []


def suggestions(field: FormField, offers: ClusterOptions | None) -> list[str]:
    return field.choices or (offers.by_key.get(str(field.place[-1]), []) if offers else [])


def _fault(obstacle: str) -> Fault:
    path, _, reason = obstacle.partition(": ")
    return Fault(tuple(int(key) if key.isdecimal() else key for key in re.findall(r"\w+", path)), reason)
