"""`spec.environment`: a library's environment, which runs in pods of its own and plays the episodes."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from nrl_api.schema.cel import ValidationRule, cel_rules, differs, enforce, given, unused
from nrl_api.schema.markers import Needs
from nrl_api.schema.string_types import Cores, Requirement, Size, Word
from nrl_api.spec.pods import EnvVar, Placement
from nrl_api.spec.workflow import EpisodeLimits

_RULES = (
    ValidationRule(
        "name",
        ~given("name") & (differs("kind", "openenv") | ~given("image") | given("packages")),
        "required, unless the kind is openenv and an image without packages starts the server itself",
    ),
    unused("port", given("name"), "is only for an image that starts the server itself; remove it, or name"),
    unused("renderer", differs("kind", "verifiers"), "is only for the kind verifiers; remove it"),
)


class Environment(Placement, EpisodeLimits):
    """An environment, the pods that serve it, and the limits on its episodes."""

    kind: Literal["openenv", "verifiers", "reasoning-gym"] = Field(description="The environment's library.")
    name: Word | None = Field(
        default=None,
        description="OpenEnv's server as `module:app`, the id of verifiers' task set, or the name of "
        "reasoning-gym's data set.",
    )
    args: dict[str, JsonValue] | None = Field(
        default=None,
        description="The arguments of OpenEnv's `reset`, verifiers' `env` settings, or the settings of "
        "reasoning-gym's data set.",
    )
    renderer: Word | None = Field(
        default=None,
        description="Has verifiers make the prompts' tokens with this renderer, such as `qwen3`. By default nrl makes "
        "them with the model's chat template.",
    )
    packages: list[Requirement] | None = Field(
        default=None, max_length=64, description="Python packages to install beside the library, as pip takes them."
    )
    image: Annotated[Word | None, Needs.CLUSTER] = Field(
        default=None, description="An image that has the library and the packages, so that none is installed."
    )
    port: Annotated[int | None, Needs.CLUSTER] = Field(
        default=None, ge=1, le=65535, description="The port of the server that `image` starts. Defaults to 8000."
    )
    replicas: Annotated[int | None, Needs.CLUSTER] = Field(
        default=None, ge=1, le=64, description="The number of pods. Defaults to 1."
    )
    cpu: Annotated[Cores | None, Needs.CLUSTER] = Field(
        default=None, description="The cores that each pod requests. Defaults to 250m."
    )
    memory: Annotated[Size | None, Needs.CLUSTER] = Field(
        default=None, description="The memory that each pod requests, and its limit. Defaults to 2Gi."
    )
    env: list[EnvVar] | None = Field(
        default=None, max_length=16, description="The server's environment variables. It gets none of the run's."
    )
    allow_egress: bool = Field(
        default=False, description="Lets the server open connections. Otherwise it can only respond to the run."
    )

    rules = cel_rules(_RULES)

    @property
    def uses_sandboxes(self) -> bool:
        """Whether its episodes are sure to take sandboxes. Those of verifiers may, if the run has `sandbox`."""
        return False

    @property
    def module(self) -> str | None:
        """The Python module that `name` refers to, which may be in the user's project."""
        if not self.name or self.kind == "reasoning-gym":
            return None
        if self.kind == "openenv":
            return self.name.partition(":")[0]
        return self.name.rpartition("/")[2].partition("@")[0].replace("-", "_").lower()

    @model_validator(mode="after")
    def _check(self) -> Self:
        enforce(_RULES, self.document())
        return self
