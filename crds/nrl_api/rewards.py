"""What scores a reply."""

from typing import Annotated

from pydantic import Field

from nrl_api.base import Strict
from nrl_api.formats import part


class Reward(Strict):
    name: Annotated[str, part("math")] = Field(
        description="`math`, or `module:function` for your own, called as `f(completions, **columns) -> list[float]`."
    )
    weight: float = Field(default=1.0, description="Its factor in the sum of rewards.")


Rewards = Annotated[list[Reward], Field(min_length=1, max_length=16)]
