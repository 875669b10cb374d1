"""`spec.services`: servers that a run brings along, such as a sandbox."""

from typing import Annotated

from pydantic import Field

from nrl_api.schema.string_types import RUN_NAME, AbsolutePath, Argument, Cores, Size, Word
from nrl_api.spec.pods import EnvVar, Placement


class Service(Placement):
    """A server whose pods live as long as the run's job."""

    name: Annotated[str, Field(pattern=RUN_NAME, max_length=20)] = Field(
        description="The service's name. The run finds one named `sandbox` at the address in `NRL_SANDBOX_URL`."
    )
    image: Word = Field(description="The service's image, which must run as a user other than root.")
    command: list[Argument] | None = Field(
        default=None,
        min_length=1,
        max_length=64,
        description="The command and its arguments, which no shell reads. Defaults to the image's.",
    )
    port: int = Field(ge=1, le=65535, description="The port that the service listens on.")
    ready_path: AbsolutePath | None = Field(
        default=None,
        description="The service is ready once this path responds over HTTP. By default it is ready once the port is "
        "open.",
    )
    replicas: int = Field(default=1, ge=1, le=64, description="The number of pods behind the service's address.")
    cpu: Cores | None = Field(default=None, description="The cores that each pod requests. Defaults to 250m.")
    memory: Size = Field(default="1Gi", description="The memory that each pod requests, and its limit.")
    env: list[EnvVar] | None = Field(
        default=None, max_length=32, description="The service's environment variables. It gets none of the run's."
    )
    allow_egress: bool = Field(
        default=False,
        description="Lets the service open connections, also to DNS. Otherwise it can only respond to the run.",
    )

    @property
    def variable(self) -> str:
        """The environment variable that holds the service's address."""
        return url_variable(self.name)


def url_variable(service_name: str) -> str:
    """Returns the environment variable that holds the address of the service with that name."""
    return f"NRL_{service_name.upper().replace('-', '_')}_URL"
