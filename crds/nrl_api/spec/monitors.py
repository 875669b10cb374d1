"""`spec.monitors`: the experiment trackers that get the metrics, besides the run directory."""

from typing import Annotated

from pydantic import Field

from nrl_api.schema.base import Strict
from nrl_api.schema.string_types import CurveName, Server, Text


class TensorBoard(Strict):
    """Turns TensorBoard's event files on. It has no settings."""


class Wandb(Strict):
    """The settings for Weights & Biases."""

    entity: CurveName | None = Field(
        default=None, description="The team or user. Defaults to the API key's default entity."
    )
    url: Server | None = Field(
        default=None, description="The address of a server of your own. Defaults to `WANDB_BASE_URL`, or to W&B's."
    )
    name: Text | None = Field(default=None, description="The run's name in W&B. Defaults to the RLRun's.")
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] | None = Field(
        default=None, min_length=1, max_length=32, description="The run's tags in W&B."
    )


class MLflow(Strict):
    """The settings for MLflow."""

    url: Server | None = Field(
        default=None, description="The address of the tracking server. Defaults to `MLFLOW_TRACKING_URI`."
    )


class Monitors(Strict):
    """The experiment trackers. One is on if its section is present."""

    tensorboard: TensorBoard | None = Field(
        default=None, description="`{}` writes event files to `tensorboard/` in the run directory."
    )
    wandb: Wandb | None = Field(
        default=None, description="Sends the metrics to Weights & Biases. Put `WANDB_API_KEY` in `spec.env`."
    )
    mlflow: MLflow | None = Field(
        default=None, description="Sends the metrics to MLflow. Put its token or password in `spec.env`."
    )
    gpus: bool | None = Field(
        default=None,
        description="If true, each step's metrics have the utilization and the memory of the trainer's and the "
        "engines' GPUs. Defaults to false.",
    )

    @property
    def names(self) -> list[str]:
        """The names of the monitors that are on."""
        return [name for name, settings in self if isinstance(settings, Strict)]
