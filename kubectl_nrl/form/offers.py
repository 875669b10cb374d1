"""What the cluster has, for a form to offer."""

from dataclasses import dataclass

from kubectl_nrl.doctor.cluster import Cluster, by_name
from kubectl_nrl.form.fields import Field
from kubectl_nrl.kubectl import Kubectl
from nrl_api import names
from nrl_api.pods import GPU_TYPE_LABEL

_KUEUE = "kueue.x-k8s.io"


@dataclass(frozen=True)
class Offers:
    namespace: str
    by_key: dict[str, list[str]]  # By the last part of a field's path. Empty where the user may not look.

    @classmethod
    def of(cls, kubectl: Kubectl) -> "Offers":
        cluster = Cluster(kubectl)

        def named(resource: str, group: str) -> list[str]:
            served = any(api.startswith(f"{group}/") for api in cluster.apis)
            return sorted(by_name(cluster.items(resource)) or ()) if served else []

        types = {node.labels[GPU_TYPE_LABEL] for node in cluster.nodes or () if GPU_TYPE_LABEL in node.labels}
        by_key = {
            "gpuType": sorted(types),
            "claimName": sorted(cluster.claims or ()),
            "queue": named(f"localqueues.{_KUEUE}", _KUEUE),
            "profile": named(names.PROFILE_RESOURCE, names.GROUP),
        }
        return cls(cluster.namespace, by_key)


def suggestions(field: Field, offers: Offers | None) -> list[str]:
    return field.choices or (offers.by_key.get(str(field.place[-1]), []) if offers else [])
