"""The resource."""

from typing import Literal

from pydantic import Field

from nrl_api.base import Json, Strict
from nrl_api.formats import Labels, ObjectName, RunName
from nrl_api.spec import Spec, TrainingSpec, kind_of


class Metadata(Strict):
    name: RunName
    namespace: ObjectName | None = None
    labels: Labels | None = None
    annotations: dict[str, str] | None = None


class RLRun(Strict):
    api_version: Literal["nrl.dev/v1alpha1"]
    kind: Literal["RLRun"]
    metadata: Metadata
    spec: Spec = Field(description="The experiment and the hardware.")

    def as_written(self) -> Json:
        """Without defaults, which are for the API server and the operator to supply."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class TrainingRun(RLRun):
    spec: TrainingSpec


def model_for(document: Json) -> type[RLRun]:
    return TrainingRun if kind_of(document.get("spec")) is TrainingSpec else RLRun
