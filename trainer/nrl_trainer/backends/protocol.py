"""The interface of a training backend, and the plain data that passes between the driver and the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal, Protocol

from torch import Tensor
from torch.optim import Optimizer

from nrl_api.spec.training import Lora, Training
from nrl_api.storage.records import StoredFile
from nrl_trainer.backends.router_replay import RouterReplay
from nrl_trainer.devices import Precision
from nrl_trainer.failures import is_outage
from nrl_trainer.models import model_config
from nrl_trainer.models.model_config import LoadOptions
from nrl_trainer.samples import Sample
from nrl_trainer.weights.shards import Shard

# The tensors that a backend keeps for each weight, all in float32. The last two are Adam's moments.
TensorKind = Literal["weight", "grad", "exp_avg", "exp_avg_sq"]
# Returns a micro-batch's term of the loss, given its index and its outputs. Those have a row for each loss
# token, with the columns of `objectives.TokenOutputs`, or for a critic with its value.
LossFn = Callable[[int, Tensor], Tensor]
# Marks a checkpoint as complete, given its files.
CommitFn = Callable[[dict[str, StoredFile]], None]
# Says before each micro-batch whether to go on. Its n-th result is the same on all ranks.
ProceedFn = Callable[[], bool]


def always_proceed() -> bool:
    return True


class PassAborted(Exception):
    """A pass was given up between two micro-batches. It left no gradient, and changed no weight."""


class Packing(IntEnum):
    """How the samples of a micro-batch are laid out. A higher one is faster, and fewer models allow it."""

    NONE = 0  # A micro-batch is one sample, or one preference pair.
    PACKED = 1  # Samples lie end to end in one sequence.
    SHARED_PROMPTS = 2  # Packed samples with the same prompt also compute it once, as a shared prefix.


@dataclass(frozen=True, order=True)
class PackingChoice:
    """The packing that a backend has chosen for its model."""

    packing: Packing
    reason: str | None = field(default=None, compare=False)  # Why it is below the one that the config allows.


@dataclass(frozen=True)
class MemoryPlan:
    """What a rank spends spare memory on. No choice changes a result by more than rounding."""

    replicas: int = 1  # Under FSDP, the copies of the model that the ranks hold, each sharded over neighbours.
    keeps_gathered: bool = False  # Under FSDP, the weights are gathered once for all micro-batches.
    keeps_gradient: bool = False  # Under FSDP, the gradient is reduced once, after the last micro-batch.
    reference_on_device: bool = False  # Otherwise the reference model is kept in the host's memory.


@dataclass(frozen=True)
class BackendConfig:
    """All that a rank needs to build its models."""

    model_path: str
    precision: Precision
    gpu: bool
    training: Training
    lora: Lora | None = None
    sends_adapter: bool = False  # The engines get the adapter alone, and not the merged weights.
    has_reference: bool = False
    critic_path: str | None = None
    packing: Packing = Packing.PACKED  # The fastest that a backend may choose.
    replays_routes: bool = False  # Samples may come with the experts that an engine chose.
    frozen_name_parts: tuple[str, ...] = ()  # The policy's weights whose names contain one of these do not change.
    is_critic: bool = False  # The model gives values in place of log-probs, as a reward model does too.
    plan: MemoryPlan = field(default_factory=MemoryPlan)
    load_options: LoadOptions = field(default_factory=LoadOptions)
    critic_load_options: LoadOptions = field(default_factory=LoadOptions)

    def read_hf_config(self) -> Any:
        return model_config.read(self.model_path, self.load_options)

    def for_critic(self) -> "BackendConfig":
        """The config with which the critic is built."""
        assert self.critic_path, "the run has a critic"
        return replace(
            self,
            model_path=self.critic_path,
            load_options=self.critic_load_options,
            lora=None,
            replays_routes=False,
            is_critic=True,
        )

    @property
    def shares_prompts(self) -> bool:
        return self.packing is Packing.SHARED_PROMPTS

    @property
    def export_precision(self) -> Precision:
        """The precision of an export. Under LoRA it is float32, since bfloat16 would round most changes away."""
        return "float32" if self.lora else self.precision


@dataclass(frozen=True)
class RankMetrics:
    """One rank's metrics of an update. Those of all ranks add up, but for the norm, which is the same on each."""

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
    may_pass: bool = False  # Whether the error is a full disk or an outage, so that a later save may succeed.

    @classmethod
    def after(cls, seconds: float, error: BaseException | None) -> "SaveResult":
        """The result of a save that took `seconds`, and ended with `error` or with none."""
        if not error:
            return cls(seconds)
        return cls(seconds, str(error) or type(error).__name__, is_outage(error))


@dataclass(frozen=True)
class BackendTensors:
    """A backend's large tensors, grouped by what offloading must do with them."""

    weights: list[Tensor]  # The tensors that its shards are views of.
    moments: list[Tensor]  # Adam's.
    scratch: list[Tensor]  # Need no copy, since the next pass or `sync_model_params` overwrites them.


class Backend(Protocol):
    """One model on one rank. All ranks make each call together, in a process group that is already set up."""

    optimizers: list[Optimizer]
    dp_rank: int  # The data-parallel rank, which decides the micro-batches that this rank works on.
    packing_choice: PackingChoice
    router_replay: RouterReplay
    is_output_rank: bool  # True on one rank for each `dp_rank`, among those that see the model's outputs.

    def run_pass(
        self,
        micro_batches: Sequence[Sequence[Sample]],
        loss_fn: LossFn,
        *,
        backward: bool,
        entropy_grad: bool = False,
        proceed: ProceedFn = always_proceed,
    ) -> None:
        """Runs the model on each micro-batch, and with `backward` leaves the gradient of the sum of their losses.

        The entropies have a gradient only with `entropy_grad`. Every rank must get the same number of micro-batches.
        Raises `PassAborted` once `proceed` has returned False.
        """

    def optimizer_step(self, lr: float) -> float:
        """Applies the gradient, and returns its norm before clipping. One that is not finite changes nothing."""

    def shards(self, kind: TensorKind = "weight") -> list[Shard]:
        """This rank's shards. Over all ranks, those that are not replicas cover each weight once."""

    def sync_model_params(self) -> None:
        """Has the model compute with what the shards now hold. Call it after writing to them."""

    def memory(self) -> BackendTensors:
        """The tensors that offloading moves or frees."""
