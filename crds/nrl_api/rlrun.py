"""The resource."""

from typing import Literal

from pydantic import Field

from nrl_api.schema.base import Json, Strict
from nrl_api.schema.string_types import Labels, ObjectName, RunName
from nrl_api.spec.root import Spec, TrainingSpec, spec_model_for


class Metadata(Strict):
    name: RunName = Field(description="Lower-case letters, digits and dashes. It names the pods too.")
    namespace: ObjectName | None = Field(default=None, description="Unset: that of `-n`, or of your context.")
    labels: Labels | None = Field(default=None, description="Labels on the RLRun.")
    annotations: dict[str, str] | None = Field(default=None, description="Annotations on the RLRun.")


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
    return TrainingRun if spec_model_for(document.get("spec")) is TrainingSpec else RLRun
