"""Where the curves go besides the run directory."""

from pydantic import Field

from nrl_api.schema.base import Strict
from nrl_api.schema.string_types import CurveName, Server


class TensorBoard(Strict):
    pass


class Wandb(Strict):
    entity: CurveName | None = Field(default=None, description="The team or user. Unset: the key's default.")
    url: Server | None = Field(default=None, description="A server of your own. Unset: `WANDB_BASE_URL`, or W&B's.")


class MLflow(Strict):
    url: Server | None = Field(default=None, description="The tracking server. Unset: `MLFLOW_TRACKING_URI`.")


class Monitors(Strict):
    tensorboard: TensorBoard | None = Field(
        default=None, description="`{}` writes event files to `tensorboard/` in the run directory."
    )
    wandb: Wandb | None = Field(default=None, description="Weights & Biases. Put `WANDB_API_KEY` in `spec.env`.")
    mlflow: MLflow | None = Field(default=None, description="MLflow. Put its token or password in `spec.env`.")

    @property
    def names(self) -> list[str]:
        """Of those that are on."""
        return [name for name, settings in self if settings]
