"""What the loop needs of a training backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from torch import Tensor
from torch.optim import Optimizer

from nrl_api.spec.training import Lora, Training
from nrl_api.storage.records import StoredFile
from nrl_trainer.devices import Precision
from nrl_trainer.failures import is_outage
from nrl_trainer.samples import Sample
from nrl_trainer.weights.shards import Shard

# What there is of each weight, all in float32. The last two are Adam's.
TensorKind = Literal["weight", "grad", "exp_avg", "exp_avg_sq"]
# A pack's term of the loss, from its index and a row for each own token: the log-prob and the entropy, or the value.
LossFn = Callable[[int, Tensor], Tensor]
# Makes a checkpoint whole, given its files.
CommitFn = Callable[[dict[str, StoredFile]], None]
# Asked before each micro-batch whether to go on. Its n-th answer is the same on all ranks.
ProceedFn = Callable[[], bool]


def always() -> bool:
    return True


class PassAborted(Exception):
    """A pass was given up between two micro-batches. It left no gradient, and changed no weight."""


@dataclass(frozen=True)
class MemoryPlan:
    """What a rank spends spare memory on. No choice changes a result by more than rounding."""

    replicas: int = 1  # Under FSDP, the copies of the model that the ranks hold, each sharded over neighbours.
    keeps_gathered: bool = False  # Under FSDP, the weights are gathered once for all micro-batches.
    keeps_gradient: bool = False  # Under FSDP, the gradient is reduced once, after the last micro-batch.
    reference_on_device: bool = False  # Otherwise the reference model waits in the host's memory.


@dataclass(frozen=True)
class BackendConfig:
    model_path: str
    precision: Precision
    gpu: bool
    training: Training
    lora: Lora | None = None
    sends_adapter: bool = False  # The engines get the adapter alone, and not the merged weights.
    has_reference: bool = False
    critic_path: str | None = None
    shares_prompts: bool = False
    is_critic: bool = False  # It gives values in place of log-probs.
    plan: MemoryPlan = field(default_factory=MemoryPlan)

    @property
    def export_precision(self) -> Precision:
        """An adapter's change to a weight is often less than bfloat16 can add to it."""
        return "float32" if self.lora else self.precision


@dataclass(frozen=True)
class RankMetrics:
    """A rank's share of an update. Those of all ranks add up, but for the norm, which each has whole."""

    loss: float = 0.0
    totals: dict[str, tuple[float, int]] = field(default_factory=dict)  # Each metric's sum and count.
    grad_norm: float = 0.0


@dataclass(frozen=True)
class CheckpointContents:
    """What to save or load besides the policy's weights. A count of updates stands for Adam's state too."""

    updates: int | None = None
    critic_updates: int | None = None
    reference: bool = False


@dataclass(frozen=True)
class SaveResult:
    """How a save ended."""

    seconds: float
    error: str | None = None
    may_pass: bool = False  # Whether the error is a full disk or an outage, and no refusal.

    @classmethod
    def after(cls, seconds: float, error: BaseException | None) -> "SaveResult":
        return cls(seconds, str(error) or type(error).__name__, is_outage(error)) if error else cls(seconds)


@dataclass(frozen=True)
class BackendTensors:
    """A rank's large tensors."""

    weights: list[Tensor]  # Those that its pieces are views of.
    moments: list[Tensor]  # Adam's moments.
    scratch: list[Tensor]  # Overwritten by the next step, or by `sync_model_params`.


class Backend(Protocol):
    """One rank. All ranks make each call together, in a process group that is already set up."""

    optimizers: list[Optimizer]
    dp_rank: int  # Which share of a batch this rank works on.
    is_output_rank: bool  # True on one rank of each share, among those that see its outputs.

    def run_pass(
        self,
        packs: Sequence[Sequence[Sample]],
        term: LossFn,
        *,
        backward: bool,
        entropy: bool = False,
        proceed: ProceedFn = always,
    ) -> None:
        """With `backward` it leaves the gradient of the terms' sum, by way of the entropies too with `entropy`.

        Each share has as many packs as the others. Raises `PassAborted` once `proceed` has said no.
        """

    def optimizer_step(self, learning_rate: float) -> float:
        """Applies the gradient, and returns its norm before clipping. One that is not finite changes nothing."""

    def shards(self, part: TensorKind = "weight") -> list[Shard]:
        """Over all ranks, those that are not duplicates cover each weight once."""

    def sync_model_params(self) -> None:
        """Call after writing to the pieces."""

    def memory(self) -> BackendTensors: ...
