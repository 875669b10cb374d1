"""What the loop needs of a training backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from nrl_api.spec import Training
from nrl_trainer.devices import Precision
from nrl_trainer.samples import Sample


@dataclass(frozen=True)
class BackendConfig:
    model_path: str
    precision: Precision
    gpu: bool
    training: Training
    temperature: float
    bucket_bytes: int = 256 * 2**20


@dataclass(frozen=True)
class Update:
    """The result of a step, the same on every rank."""

    loss: float
    grad_norm: float
    logprob_gap: float  # The mean distance between the engine's log-probs and ours.


class Backend(Protocol):
    """One rank. All ranks make each call together, in a process group that is already set up."""

    def learn(self, packs: Sequence[Sequence[Sample]], reply_tokens: int) -> Update:
        """One optimizer step. Each rank gets as many packs as the others; `reply_tokens` counts the whole step."""

    def bucket_count(self) -> int: ...

    def bucket(self, index: int, checkpoint_names: bool) -> bytes:
        """Some whole weights, in the computing precision, as safetensors. Empty on every rank but the first.

        They are named as in the model's files, or else as in the transformers module.
        """

    def export(self, folder: Path) -> None:
        """Writes the weights as transformers reads them."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...
