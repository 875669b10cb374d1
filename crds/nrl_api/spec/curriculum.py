"""`spec.data.curriculum`, which draws prompts by how well they have gone."""

from typing import Self

from pydantic import Field, model_validator

from nrl_api.schema.base import FieldError, Strict
from nrl_api.schema.string_types import Text


class Curriculum(Strict):
    """Says which rows count as too easy or too hard, and how much more seldom they are drawn."""

    decay: float = Field(
        default=0.2,
        gt=0,
        le=0.99,
        description="A row's chance of being drawn is multiplied by this for each time in succession that it was too "
        "easy or too hard.",
    )
    min_chance: float = Field(
        default=0.02, ge=0.01, le=0.99, description="The lowest that this chance falls, so that every row comes back."
    )
    hard_below: float | None = Field(
        default=None,
        description="A row is too hard if its completions' mean reward is below this. A row whose rewards are all "
        "equal always counts as too easy or too hard.",
    )
    easy_above: float | None = Field(
        default=None, description="A row is too easy if its completions' mean reward is above this."
    )
    metric: Text | None = Field(
        default=None,
        description="What counts in place of the whole reward: one reward, by the LABEL or LABEL.KEY of its metric "
        "`reward/LABEL`.",
    )

    @property
    def has_bounds(self) -> bool:
        return self.hard_below is not None or self.easy_above is not None

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.hard_below is not None and self.easy_above is not None and self.hard_below >= self.easy_above:
            raise FieldError("hardBelow", "must be less than easyAbove")
        return self
