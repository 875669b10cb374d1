"""What the cluster has for a form to suggest: GPU types, claims, queues and profiles."""

import re
from dataclasses import dataclass, replace
from typing import Self

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.queues import KUEUE_API_GROUP
from kubectl_nrl.form.fields import FormField
from kubectl_nrl.launch.local_paths import cluster_errors
from kubectl_nrl.manifest.loading import Manifest
from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.rlprofile import DEFAULT, ProfileSpec
from nrl_api.schema.validation import Fault


@dataclass(frozen=True)
class ClusterOptions:
    """The values that a cluster's namespace offers for some of a run's fields."""

    namespace: str
    values_by_key: dict[str, list[str]]  # By the last part of a field's path. Empty where the user may not list them.
    profile_specs: dict[str, Object] | None  # By the profile's name. None if the user may not list them.

    @classmethod
    def fetch(cls, kubectl: Kubectl) -> Self:
        cluster = ClusterView(kubectl)
        if names.API_VERSION not in cluster.apis:
            raise UserError("this cluster has no RLRun resource; install nrl's Helm chart, or choose a --context")
        profiles = cluster.items_by_name(names.PROFILE_RESOURCE)
        labels = cluster.gpu_type_labels
        gpu_types = {node.labels[label] for node in cluster.nodes or () for label in labels if label in node.labels}
        claims = cluster.claims
        has_kueue = cluster.has_api_group(KUEUE_API_GROUP)
        queues = cluster.items_by_name(f"localqueues.{KUEUE_API_GROUP}") if has_kueue else None
        values_by_key = {
            "gpuType": sorted(gpu_types),
            "claimName": sorted(claims or ()),
            "queue": sorted(queues or ()),
            "profile": sorted(profiles or ()),
        }
        profile_specs = None if profiles is None else {name: profile["spec"] for name, profile in profiles.items()}
        return cls(cluster.namespace, values_by_key, profile_specs)

    def launch_faults(self, manifest: Manifest) -> list[Fault]:
        """Returns why `launch` would refuse a valid run here. None are known if its profile cannot be read."""
        if self.profile_specs is None:
            return []
        run = manifest.run
        try:
            profile = ProfileSpec.model_validate(self.profile_specs.get(run.spec.profile or DEFAULT, {}))
            run = run.model_copy(update={"spec": profile.fill(run.spec)})
            return [_parse_fault(message) for message in cluster_errors(replace(manifest, run=run))]
        except ValidationError:  # A newer nrl may have written the profile.
            return []


def suggestions(field: FormField, options: ClusterOptions | None) -> list[str]:
    """Returns the values to offer for a field: those of its schema, or else those of the cluster."""
    if field.choices:
        return field.choices
    return options.values_by_key.get(str(field.place[-1]), []) if options else []


def _parse_fault(message: str) -> Fault:
    """Parses a message of the form `spec.mounts[0].path: reason`."""
    path, _, reason = message.partition(": ")
    place = tuple(int(key) if key.isdecimal() else key for key in re.findall(r"\w+", path))
    return Fault(place, reason)
