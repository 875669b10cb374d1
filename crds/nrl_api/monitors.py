"""Where the curves go besides the run directory."""

from typing import Annotated

from pydantic import Field

from nrl_api.base import Strict
from nrl_api.formats import EXPECTED, CurveName

_SERVER = r"^https?://[^\s/@?#]+(/[^\s?#]*)?$"
EXPECTED[_SERVER] = "an http:// or https:// address with no user or password in it, which go in spec.env"
Server = Annotated[str, Field(pattern=_SERVER, max_length=512)]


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
