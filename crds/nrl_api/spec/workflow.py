"""`spec.workflow`: the user's function that turns a row into an episode of several turns."""

from typing import Annotated

from pydantic import Field, JsonValue

from nrl_api.schema.base import Strict
from nrl_api.schema.string_types import function_name


class Workflow(Strict):
    """A workflow function, and the limits on its episodes."""

    name: Annotated[str, function_name()] = Field(
        description="The workflow as `module:function`. It may be plain or async."
    )
    args: dict[str, JsonValue] | None = Field(
        default=None, description="Additional keyword arguments for the function."
    )
    timeout_seconds: int = Field(
        default=600,
        ge=1,
        le=86400,
        description="Limits the time of one try at an episode. Waiting for the model does not count.",
    )
    max_turns: int = Field(
        default=32, ge=1, le=4096, description="The most completions in an episode, after which it is truncated."
    )
    retries: int = Field(
        default=1, ge=0, le=10, description="The number of further tries at an episode after an error or a time-out."
    )
    concurrency: int = Field(default=256, ge=1, le=4096, description="The most episodes that run at a time.")
