"""What the builders need besides the spec."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from nrl_api import __version__, names
from nrl_api.rlprofile import ProfileSpec
from nrl_api.schema.base import Json, Strict
from nrl_api.spec.pods import STORAGE_PATH
from nrl_api.spec.recovery import Storage
from nrl_api.spec.root import Spec
from nrl_api.status import Reader
from nrl_operator.manifests import init_container, reader_template


class Peers(Strict):
    """The pods outside a run that may reach it, as a NetworkPolicy names them."""

    operator: Json = Field(default_factory=lambda: _peer("nrl-system", name="nrl", instance="nrl"))
    prometheus: list[Json] = Field(default_factory=lambda: [_peer("monitoring", name="prometheus")])


def _peer(namespace: str, **labels: str) -> Json:
    return {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "podSelector": {"matchLabels": {f"app.kubernetes.io/{key}": value for key, value in labels.items()}},
    }


class Site(Strict):
    """The chart's settings for all runs, and the profile of one run. The defaults are the chart's."""

    operator_image: str = f"localhost/nrl-operator:{__version__}"
    cuda_image: str = f"localhost/nrl-trainer:{__version__}-cuda"
    cpu_image: str = f"localhost/nrl-trainer:{__version__}-cpu"
    image_pull_secrets: list[str] = Field(default_factory=list)
    pod_template: Json = Field(default_factory=dict)
    quick_start: bool = True
    ipv6: bool = False  # Whether pods' first addresses are IPv6. The operator goes by its own.
    network_policy: bool = True
    peers: Peers = Field(default_factory=Peers)
    log_format: Literal["text", "json"] = "text"
    profile: ProfileSpec = Field(default_factory=ProfileSpec)

    def with_profile(self, profile: ProfileSpec) -> "Site":
        return self.model_copy(update={"profile": profile})

    def for_kubernetes(self, kubernetes: str) -> "Site":
        """Returns the site without the features that this version of Kubernetes would refuse."""
        return self.model_copy(update={"quick_start": self.quick_start and init_container.works_on(kubernetes)})

    def image(self, spec: Spec) -> str:
        """Returns the image of the run's Ray pods: the spec's, else the profile's, else the chart's."""
        if spec.cluster.gpus:
            return spec.image or self.profile.image or self.cuda_image
        return spec.image or self.profile.cpu_image or self.profile.image or self.cpu_image

    @property
    def pull_secrets(self) -> list[str]:
        return list(dict.fromkeys([*self.image_pull_secrets, *(self.profile.image_pull_secrets or ())]))

    @property
    def reader(self) -> Reader:
        """What the plugin needs to start a reader pod. It goes into each run's status."""
        account = self.pod_template.get("spec", {}).get("serviceAccountName")
        template = reader_template.of_site(self.pod_template, self.profile)
        return Reader(
            image=self.operator_image,
            image_pull_secrets=self.pull_secrets,
            service_account_name=account,
            pod=template["spec"],
            metadata=template["metadata"],
        )


@dataclass(frozen=True)
class Owner:
    """The identity of one run, as the owner of its objects. A later run of the same name is another."""

    namespace: str
    name: str
    uid: str
    inherited_uid: str | None = None  # The UID of the run that made the pods which this one took over.

    @classmethod
    def of(cls, run: Json) -> "Owner":
        """Reads an RLRun as the API server gives it."""
        metadata = run["metadata"]
        return cls(metadata["namespace"], metadata["name"], metadata["uid"], run.get("status", {}).get("podUid"))

    def run_directory(self, storage: Storage | None) -> str:
        return f"{storage.root if storage else STORAGE_PATH}/runs/{self.unique_name}"

    @property
    def pod_uid(self) -> str:
        """The UID in the labels of the run's pods."""
        return self.inherited_uid or self.uid

    @property
    def unique_name(self) -> str:
        """A name that no other run can have given an object, so that "already exists" means "is ours"."""
        return f"{self.name}-{self.uid[:8]}"

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/managed-by": "nrl", names.RUN_LABEL: self.name, names.UID_LABEL: self.pod_uid}

    @property
    def reference(self) -> Json:
        """The run, as an owner reference or an Event names it."""
        return {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": self.name, "uid": self.uid}

    def metadata(self, **fields: str) -> Json:
        """Returns the metadata for an object that goes when the run does."""
        owners = [self.reference | {"controller": True}]
        return fields | {"namespace": self.namespace, "labels": self.labels, "ownerReferences": owners}

    def metadata_under(self, cluster_uid: str, **fields: str) -> Json:
        """Returns the metadata for an object that goes when the run's RayCluster does."""
        cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": self.name, "uid": cluster_uid}
        # Kueue queues a pod by itself unless its controller is queued already.
        return self.metadata(**fields) | {"ownerReferences": [cluster | {"controller": True}]}
