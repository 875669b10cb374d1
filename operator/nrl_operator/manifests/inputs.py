"""What the builders need besides the spec."""

from dataclasses import dataclass

from pydantic import Field

from nrl_api import __version__, names
from nrl_api.base import Json, Strict
from nrl_api.pods import STORAGE_PATH
from nrl_api.recovery import Storage
from nrl_api.status import Reader


class Site(Strict):
    """What the chart says of all runs. The defaults are the chart's."""

    operator_image: str = f"localhost/nrl-operator:{__version__}"
    cuda_image: str = f"localhost/nrl-trainer:{__version__}-cuda"
    cpu_image: str = f"localhost/nrl-trainer:{__version__}-cpu"
    image_pull_secrets: list[str] = Field(default_factory=list)
    pod_template: Json = Field(default_factory=dict)

    @property
    def reader(self) -> Reader:
        account = self.pod_template.get("spec", {}).get("serviceAccountName")
        return Reader(
            image=self.operator_image, image_pull_secrets=self.image_pull_secrets, service_account_name=account
        )


@dataclass(frozen=True)
class Owner:
    """One run. A later run of the same name is another."""

    namespace: str
    name: str
    uid: str
    inherited: str | None = None  # The UID of the run that made the pods which this one took over.

    @classmethod
    def of(cls, run: Json) -> "Owner":
        metadata = run["metadata"]
        return cls(metadata["namespace"], metadata["name"], metadata["uid"], run.get("status", {}).get("podUid"))

    def run_directory(self, storage: Storage | None) -> str:
        return f"{storage.root if storage else STORAGE_PATH}/runs/{self.name}-{self.uid[:8]}"

    @property
    def pod_uid(self) -> str:
        return self.inherited or self.uid

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/managed-by": "nrl", names.RUN_LABEL: self.name, names.UID_LABEL: self.pod_uid}

    @property
    def reference(self) -> Json:
        return {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": self.name, "uid": self.uid}

    def metadata(self, **fields: str) -> Json:
        """For an object that goes when the run does."""
        owners = [self.reference | {"controller": True}]
        return fields | {"namespace": self.namespace, "labels": self.labels, "ownerReferences": owners}
