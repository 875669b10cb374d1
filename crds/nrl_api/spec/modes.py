"""What a run does besides training, and where its experience goes."""

from typing import Literal

from pydantic import Field

from nrl_api.schema.base import Strict
from nrl_api.schema.string_types import Location

Mode = Literal["train", "evaluate", "generate", "learn"]


class Evaluation(Strict):
    every_steps: int = Field(
        default=25, ge=1, le=10**9, description="Steps between evaluations. Step 0 and the last step also have one."
    )
    run: Location | None = Field(
        default=None, description="For the mode `evaluate`: a run directory, each of whose checkpoints is evaluated."
    )
