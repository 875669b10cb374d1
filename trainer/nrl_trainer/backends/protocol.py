"""What the loop needs of a training backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor
from torch.optim import Optimizer

from nrl_api.experiment import Training
from nrl_api.stored import StoredFile
from nrl_trainer.devices import Precision
from nrl_trainer.samples import Sample
from nrl_trainer.weights.pieces import Piece

# What there is of each weight, all in float32. The last two are Adam's.
Part = Literal["weight", "grad", "exp_avg", "exp_avg_sq"]
# Makes a checkpoint whole, given its files.
Commit = Callable[[dict[str, StoredFile]], None]


@dataclass(frozen=True)
class BackendConfig:
    model_path: str
    precision: Precision
    gpu: bool
    training: Training
    temperature: float
    importance_cap: float | None


@dataclass(frozen=True)
class Losses:
    """Over the whole step, and the same on every rank."""

    loss: float
    logprob_gap: float  # The mean distance between the engine's log-probs and ours.
    capped_share: float


@dataclass(frozen=True)
class Update:
    losses: Losses
    grad_norm: float


@dataclass(frozen=True)
class Written:
    """How a save ended."""

    seconds: float
    error: str | None = None


@dataclass(frozen=True)
class Memory:
    """A rank's large tensors."""

    weights: list[Tensor]  # Those that its pieces are views of.
    state: list[Tensor]
    scratch: list[Tensor]  # Overwritten by the next step.


class Backend(Protocol):
    """One rank. All ranks make each call together, in a process group that is already set up."""

    optimizers: list[Optimizer]
    share: int  # Which share of a batch this rank works on.

    def backward(self, packs: Sequence[Sequence[Sample]], reply_tokens: int) -> Losses:
        """Leaves the gradient. Each share has as many packs as the others; `reply_tokens` counts the whole step."""

    def step(self) -> float:
        """Applies the gradient, and returns its norm before clipping. Refuses one that is not finite."""

    def pieces(self, part: Part = "weight") -> list[Piece]:
        """Over all ranks, those that are not duplicates cover each weight once."""

    def adopt_weights(self) -> None:
        """Call after writing to the pieces."""

    def memory(self) -> Memory: ...
