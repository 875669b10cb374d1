"""`spec.mode` and `spec.evaluation`: what a run does besides training."""

from typing import Annotated, Literal

from pydantic import Field

from nrl_api.schema.base import Strict
from nrl_api.schema.markers import ReadBy
from nrl_api.schema.string_types import Location

Mode = Literal["train", "evaluate", "generate", "learn"]


class Evaluation(Strict):
    """When the run evaluates, and which checkpoints."""

    every_steps: int = Field(
        default=25,
        ge=1,
        le=10**9,
        description="The number of steps between evaluations.",
    )
    at_start: Annotated[bool | None, ReadBy.TRAINER] = Field(
        default=None, description="If true, the model is evaluated before the first step. Defaults to true."
    )
    at_end: Annotated[bool | None, ReadBy.TRAINER] = Field(
        default=None, description="If true, the last step is evaluated, whatever `everySteps` is. Defaults to true."
    )
    run: Annotated[Location | None, ReadBy.TRAINER] = Field(
        default=None, description="In the mode `evaluate`, every checkpoint of this run directory is evaluated."
    )
