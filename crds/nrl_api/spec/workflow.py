"""The user's program that turns a row into an episode of several turns."""

from typing import Annotated

from pydantic import Field, JsonValue

from nrl_api.schema.base import Strict
from nrl_api.schema.string_types import part


class Workflow(Strict):
    name: Annotated[str, part()] = Field(description="`module:function`, plain or async.")
    args: dict[str, JsonValue] | None = Field(default=None, description="More keyword arguments for it.")
    timeout_seconds: int = Field(
        default=600, ge=1, le=86400, description="For one try at an episode. Waiting for the model does not count."
    )
    max_turns: int = Field(default=32, ge=1, le=4096, description="Replies in an episode, after which it is cut off.")
    retries: int = Field(default=1, ge=0, le=10, description="More tries after an error or a time-out.")
    concurrency: int = Field(default=256, ge=1, le=4096, description="Episodes under way at a time.")
