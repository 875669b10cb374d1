"""What the plugin asks of `python -m nrl_trainer.serving`."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from nrl_api.schema.base import Record

SERVING_COMMAND = ("python", "-P", "-m", "nrl_trainer.serving")
PROBE_COMMAND = ("python", "-P", "-m", "nrl_trainer.serving.probe")
SERVER_PORT = 8123  # On the pod's loopback address. Ray takes its own ports from 10002 on.


class ExportRequest(Record):
    """Asks for a checkpoint as a model, at `destination` or in the hub's `repository`."""

    kind: Literal["export"] = "export"
    run_directory: str
    checkpoint: str  # A step, `latest` or `best`.
    destination: str | None = None
    repository: str | None = None
    public: bool = False
    dtype: str | None = None


class ServeRequest(Record):
    """Asks for vLLM's OpenAI API on a checkpoint."""

    kind: Literal["serve"] = "serve"
    run_directory: str
    checkpoint: str
    model_name: str  # What requests give as their `model`.
    gpus: int = 0
    vllm_arguments: list[str] = Field(default_factory=list)


ServingRequest = ExportRequest | ServeRequest
SERVING_REQUEST: TypeAdapter[ServingRequest] = TypeAdapter(Annotated[ServingRequest, Field(discriminator="kind")])
