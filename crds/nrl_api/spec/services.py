"""Servers that a run brings along, such as a sandbox."""

from typing import Annotated

from pydantic import Field

from nrl_api.schema.string_types import RUN_NAME, AbsolutePath, Argument, Cores, Size, Word
from nrl_api.spec.pods import EnvVar, Placement


class Service(Placement):
    name: Annotated[str, Field(pattern=RUN_NAME, max_length=20)] = Field(
        description="The run finds `sandbox` at the address in `NRL_SANDBOX_URL`."
    )
    image: Word = Field(description="Its image, which must run as a user other than root.")
    command: list[Argument] | None = Field(
        default=None, min_length=1, max_length=64, description="With no shell. Unset: the image's."
    )
    port: int = Field(ge=1, le=65535, description="Where it listens.")
    ready_path: AbsolutePath | None = Field(
        default=None, description="It is ready once this answers over HTTP. Unset: once the port is open."
    )
    replicas: int = Field(default=1, ge=1, le=64, description="Pods behind that address.")
    cpu: Cores | None = Field(default=None, description="Cores requested for each pod. Unset: 250m.")
    memory: Size = Field(default="1Gi", description="Memory requested for each pod, and its limit.")
    env: list[EnvVar] | None = Field(default=None, max_length=32, description="It gets none of the run's variables.")
    allow_egress: bool = Field(
        default=False, description="Lets it open connections, also to DNS. Otherwise it can only answer the run."
    )

    @property
    def variable(self) -> str:
        return f"NRL_{self.name.upper().replace('-', '_')}_URL"
