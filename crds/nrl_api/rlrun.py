"""The RLRun resource, as a manifest gives it."""

from typing import Literal

from pydantic import Field

from nrl_api.schema.base import Json, Strict
from nrl_api.schema.string_types import Labels, ObjectName, RunName
from nrl_api.spec.root import Spec
from nrl_api.spec.training_spec import TrainingSpec, spec_model_for


class Metadata(Strict):
    """The part of an object's metadata that a manifest may set."""

    name: RunName = Field(description="The name, in lower-case letters, digits and dashes. It names the pods too.")
    namespace: ObjectName | None = Field(
        default=None, description="The run's namespace. Defaults to that of `-n`, or of your context."
    )
    labels: Labels | None = Field(default=None, description="Labels on the RLRun.")
    annotations: dict[str, str] | None = Field(default=None, description="Annotations on the RLRun.")


class RLRun(Strict):
    """A run of any kind, without its status."""

    api_version: Literal["nrl.dev/v1alpha1"]
    kind: Literal["RLRun"]
    metadata: Metadata
    spec: Spec = Field(description="The experiment and the hardware.")

    def as_written(self) -> Json:
        """Returns the manifest without defaults, which are for the API server and the operator to supply."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class TrainingRun(RLRun):
    """A run of our trainer, as opposed to one with an `entrypoint`."""

    spec: TrainingSpec


def model_for(document: Json) -> type[RLRun]:
    """Returns the model to validate a manifest with."""
    return TrainingRun if spec_model_for(document.get("spec")) is TrainingSpec else RLRun
