"""`spec.monitors`: the experiment trackers that get the metrics, besides the run directory."""

from pydantic import Field

from nrl_api.schema.base import Strict
from nrl_api.schema.string_types import CurveName, Server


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

    @property
    def names(self) -> list[str]:
        """The names of the monitors that are on."""
        return [name for name, settings in self if settings]
