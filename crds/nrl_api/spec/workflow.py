"""`spec.workflow`: what turns a row into an episode of several turns."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from nrl_api.schema.base import Strict
from nrl_api.schema.cel import ValidationRule, cel_rules, enforce, given, unused
from nrl_api.schema.string_types import function_name

BuiltInTool = Literal["shell", "python"]
_RULES = (
    ValidationRule("name", ~given("name", "tools"), "required, or else tools"),
    unused("tools", given("name"), "a function of yours chooses its tools itself, in episode.chat; remove it"),
    unused("args", ~given("name"), "needs name, the function that takes them"),
)


class EpisodeLimits(Strict):
    """The limits on the episodes of a workflow or an environment."""

    timeout_seconds: int = Field(
        default=600,
        ge=1,
        le=86400,
        description="Limits the time of one try at an episode. Waiting for the model or for a free sandbox does not "
        "count.",
    )
    max_turns: int = Field(
        default=32, ge=1, le=4096, description="The most completions in an episode, after which it is truncated."
    )
    retries: int = Field(
        default=1, ge=0, le=10, description="The number of further tries at an episode after an error or a time-out."
    )
    concurrency: int = Field(default=256, ge=1, le=4096, description="The most episodes that run at a time.")


class Workflow(EpisodeLimits):
    """A workflow function or a list of built-in tools, and the limits on its episodes."""

    name: Annotated[str, function_name()] | None = Field(
        default=None, description="The workflow as `module:function`. It may be plain or async."
    )
    args: dict[str, JsonValue] | None = Field(
        default=None, description="Additional keyword arguments for the function."
    )
    tools: list[BuiltInTool] | None = Field(
        default=None,
        min_length=1,
        max_length=2,
        description="In place of `name`, lets the model call these tools in its episode's sandbox until it answers "
        "without a call.",
    )

    rules = cel_rules(_RULES)

    @property
    def uses_sandboxes(self) -> bool:
        """Whether its episodes are sure to take sandboxes. A function may, if the run has `sandbox`."""
        return bool(self.tools)

    @model_validator(mode="after")
    def _check(self) -> Self:
        enforce(_RULES, self.document())
        return self
