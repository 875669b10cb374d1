"""One rank's models: the policy, and as the algorithm needs them, its reference and a critic.

Any tensor may be offloaded between calls, so each method first restores what it needs. There are two reasons for it:

- A colocated engine needs the device. The driver then calls `offload`.
- `spec.training.offload` is set. Adam's moments and the critic are then on the device only while they are in use.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from nrl_trainer import arrays
from nrl_trainer.algorithms.objectives import Objective, TrainingSample
from nrl_trainer.algorithms.training_batch import ModelRole
from nrl_trainer.backends import optimizer_state
from nrl_trainer.backends.adapters import Adapters, SupportsLora
from nrl_trainer.backends.offloadable_model import OffloadableModel, StateGroup
from nrl_trainer.backends.protocol import (
    Backend,
    BackendConfig,
    CheckpointContents,
    PackingChoice,
    PassAborted,
    ProceedFn,
    RankMetrics,
    TensorKind,
    always_proceed,
)
from nrl_trainer.backends.reference import ReferenceModel
from nrl_trainer.samples import Sample, derive_seed
from nrl_trainer.weights.host_buffer import HostBuffer
from nrl_trainer.weights.rounding import stochastically_rounded
from nrl_trainer.weights.shards import Shard

MicroBatches = Sequence[Sequence[TrainingSample]]
REFERENCE_PREFIX = "reference/"  # Comes before the names of the reference's weights in a checkpoint.


class ModelState:
    """Trains, offloads and exposes one rank's shards of the models. All ranks make each call together."""

    def __init__(
        self,
        make_backend: Callable[[BackendConfig], Backend],
        config: BackendConfig,
        proceed: ProceedFn = always_proceed,
    ) -> None:
        self.policy = make_backend(config)
        self.host_buffer = HostBuffer()
        self._config = config
        self._proceed = proceed
        self._policy_updates = 0  # As a checkpoint counts them. They seed the dropout.
        self._models = {"policy": OffloadableModel(self.policy, self.host_buffer)}
        if config.critic_path:
            self._models["critic"] = OffloadableModel(make_backend(config.for_critic()), self.host_buffer)
        self._reference: ReferenceModel | None = None
        if config.has_reference:
            self.snapshot_reference()
        self.offload_idle_state()

    @property
    def packing_choice(self) -> PackingChoice:
        """The fastest packing that all models allow. They get the same micro-batches."""
        return min(model.backend.packing_choice for model in self._models.values())

    def compute_logprobs(self, micro_batches: MicroBatches, role: ModelRole) -> list[list[Sequence[float]]] | None:
        """Returns log-probs, or the critic's values, as [micro-batch][sample][loss token]. None but on output ranks."""
        logprobs: list[Tensor] = []

        def record(_index: int, outputs: Tensor) -> Tensor:
            logprobs.append(outputs[:, 0])
            return outputs.sum()

        samples = [[_without_scores(sample.sample) for sample in micro_batch] for micro_batch in micro_batches]
        if role == "reference":  # It is a fixed model, which chooses its experts itself and has sampled nothing.
            samples = [[_without_routes(sample.unfiltered()) for sample in micro_batch] for micro_batch in samples]
        with self._ready_for_pass(role) as model:
            model.backend.run_pass(samples, record, backward=False, proceed=self._proceed)
        if not model.backend.is_output_rank:
            return None
        lengths = [sample.num_loss_tokens for micro_batch in micro_batches for sample in micro_batch]
        by_sample = iter(torch.cat(logprobs).cpu().double().split(lengths) if lengths else ())
        return [[arrays.floats(next(by_sample).numpy()) for _ in micro_batch] for micro_batch in micro_batches]

    def train_step(
        self, micro_batches: MicroBatches, role: ModelRole, objective: Objective, lr: float | None
    ) -> RankMetrics:
        """Makes one optimizer update. With an `lr` of None it only computes the loss and the metrics."""
        with self._ready_for_pass(role) as model:
            backend = model.backend
            updates_policy = role == "policy" and lr is not None
            with self._dropout() if updates_policy else nullcontext():
                metrics = accumulate_gradients(
                    backend, micro_batches, objective, backward=lr is not None, proceed=self._proceed
                )
            if lr is None:
                return metrics
            model.restore(StateGroup.MOMENTS)
            with self._holding_frozen_weights() if updates_policy else nullcontext():
                grad_norm = backend.optimizer_step(lr)
            model.mark_changed()
            if not math.isfinite(grad_norm):
                _require_finite_weights(backend, role)
            elif updates_policy:
                self._policy_updates += 1
            return replace(metrics, grad_norm=grad_norm)

    def snapshot_reference(self) -> None:
        """Makes the reference model a copy of the policy as it is now."""
        self._models["policy"].restore(StateGroup.WEIGHTS)
        if self._reference:
            self._reference.copy_from_policy()
        else:
            on_host = self._config.gpu and not self._config.plan.reference_on_device
            self._reference = ReferenceModel(self.policy, self.host_buffer, on_host=on_host)

    def reset_optimizer(self) -> None:
        """Clears Adam's state and renews the reference, as if the run had begun with the policy's current weights."""
        self._models["policy"].restore(StateGroup.WEIGHTS | StateGroup.MOMENTS)
        for optimizer in self.policy.optimizers:
            optimizer_state.reset(optimizer)
        self._policy_updates = 0
        self._models["policy"].mark_changed()
        if self._reference:
            self.snapshot_reference()
        self.offload_idle_state()

    @property
    def swaps_models(self) -> bool:
        """Whether the device holds only one of the policy and the critic at a time."""
        return self._config.training.offload and "critic" in self._models

    def checkpoint_shards(self, contents: CheckpointContents, *, for_loading: bool = False) -> Iterator[list[Shard]]:
        """Yields the policy's shards with the reference's, and then the critic's, under their names in a checkpoint.

        They stay valid until `offload_idle_state`, or with `swaps_models` until the next list is requested.
        With `for_loading`, the caller writes to each list before it requests the next.
        """
        if for_loading:
            self._policy_updates = contents.updates or 0
        shards: list[Shard] = []
        if self._reference and contents.reference:
            shards = _prefixed(REFERENCE_PREFIX, self._reference.shards)
            if for_loading:
                self._reference.prepare_for_write()
        for prefix, model, updates in self._checkpointed_models(contents):
            self._swap_in(model, StateGroup.ALL)
            kinds: list[TensorKind] = ["weight"]
            if updates is not None:
                kinds += optimizer_state.MOMENTS
                for optimizer in model.backend.optimizers:
                    optimizer_state.allocate(optimizer)
            for kind in kinds:
                shards += _prefixed(f"{prefix}{kind}/", model.backend.shards(kind))
            yield shards
            shards = []
            if for_loading:
                model.mark_changed()
                model.backend.sync_model_params()
                for optimizer in model.backend.optimizers:
                    optimizer_state.set_steps(optimizer, updates or 0)
        self._swap_in(self._models["policy"], StateGroup.FOR_A_PASS)

    def offload_idle_state(self) -> None:
        """With `spec.training.offload`, takes Adam's moments and the critic off the device."""
        if self._config.training.offload:
            self._models["policy"].offload(StateGroup.MOMENTS)
            if critic := self._models.get("critic"):
                critic.offload(StateGroup.ALL)

    def engine_shards(self) -> list[Shard]:
        """The shards that a weight sync sends to the engines."""
        if self._config.sends_adapter:
            self._models["policy"].restore(StateGroup.WEIGHTS)
            return self.policy.shards()
        shards = self.export_shards()
        if self._config.lora and self._config.precision == "bfloat16":
            return [stochastically_rounded(shard) if shard.compute else shard for shard in shards]
        return shards

    def export_shards(self) -> list[Shard]:
        """The shards of the full policy, with any adapter merged into it."""
        self._models["policy"].restore(StateGroup.WEIGHTS)
        return self._adapters.merged_shards() if self._adapters else self.policy.shards()

    def offload(self, *, weights: bool) -> None:
        """Frees the device for a colocated engine. Without `weights`, the policy's stay there for the weight sync."""
        for role, model in self._models.items():
            keeps_weights = role == "policy" and not weights
            model.offload(~StateGroup.WEIGHTS if keeps_weights else StateGroup.ALL)
        if not weights:
            self._models["policy"].restore(StateGroup.WEIGHTS)

    @property
    def _adapters(self) -> Adapters | None:
        return self.policy.adapters if isinstance(self.policy, SupportsLora) else None

    @contextmanager
    def _dropout(self) -> Iterator[None]:
        """Turns LoRA's dropout on for one update, with masks that a resumed run draws again."""
        adapters = self._adapters
        if not (adapters and self._config.lora and self._config.lora.dropout):
            yield
            return
        torch.manual_seed(derive_seed(self._config.training.seed, "dropout", self._policy_updates, dist.get_rank()))
        adapters.set_dropout(True)
        try:
            yield
        finally:
            adapters.set_dropout(False)

    @contextmanager
    def _holding_frozen_weights(self) -> Iterator[None]:
        """Keeps an optimizer step from changing the policy's frozen weights.

        They stay in the optimizer, so that a checkpoint has the same contents whether or not they are frozen.
        """
        name_parts = self._config.frozen_name_parts
        optimizer = self._config.training.optimizer

        def frozen(kind: TensorKind) -> list[Tensor]:
            shards = self.policy.shards(kind)
            return [shard.tensor for shard in shards if any(part in f".{shard.name}" for part in name_parts)]

        if name_parts:
            for tensor in [*frozen("grad"), *frozen("exp_avg")]:
                tensor.zero_()
        if not (name_parts and optimizer and optimizer.weight_decay):
            yield
            return
        undecayed = [weight.clone() for weight in frozen("weight")]
        yield
        for weight, before in zip(frozen("weight"), undecayed, strict=True):
            weight.copy_(before)
        self.policy.sync_model_params()

    def _checkpointed_models(self, contents: CheckpointContents) -> Iterator[tuple[str, OffloadableModel, int | None]]:
        """Yields each model's prefix in a checkpoint, the model, and its count of updates."""
        yield "", self._models["policy"], contents.updates
        if contents.critic_updates is not None:
            yield "critic/", self._models["critic"], contents.critic_updates

    def _swap_in(self, model: OffloadableModel, groups: StateGroup) -> None:
        """Restores a model's tensors. With `spec.training.offload`, the other model leaves the device first."""
        for other in self._models.values():
            if self._config.training.offload and other is not model:
                other.offload(StateGroup.ALL)
        model.restore(groups)

    @contextmanager
    def _ready_for_pass(self, role: ModelRole) -> Iterator[OffloadableModel]:
        """Puts a model on the device. The reference is the policy's backend with the reference's weights."""
        model = self._models["critic" if role == "critic" else "policy"]
        self.offload_idle_state()
        self._swap_in(model, StateGroup.FOR_A_PASS)
        weights: AbstractContextManager[None] = nullcontext()
        if role == "reference":
            assert self._reference, "this run has no reference model"
            weights = self._reference.swapped_in()
        try:
            with weights:
                yield model
        except PassAborted:  # Unlike another error, it comes on all ranks, so they can still work together.
            model.backend.sync_model_params()
            self._finish_pass()
            raise
        self._finish_pass()

    def _finish_pass(self) -> None:
        self.offload_idle_state()
        self._models["policy"].restore(StateGroup.FOR_A_PASS)


def accumulate_gradients(
    backend: Backend,
    micro_batches: MicroBatches,
    objective: Objective,
    *,
    backward: bool = True,
    proceed: ProceedFn = always_proceed,
) -> RankMetrics:
    """Runs the objective over the micro-batches, and with `backward` leaves its gradient in the backend."""
    losses: list[Tensor] = []
    metric_values: dict[str, list[Tensor]] = {}

    def loss_fn(index: int, outputs: Tensor) -> Tensor:
        if not micro_batches[index]:
            return outputs.sum()  # An empty micro-batch only takes part in the other ranks' collectives.
        loss, metrics = objective(outputs, micro_batches[index])
        losses.append(loss.detach().reshape(1))
        for name, values in metrics.items():
            metric_values.setdefault(name, []).append(values.detach())
        return loss

    samples = _plain_samples(micro_batches)
    backend.router_replay.take_counts()  # Those of earlier passes do not belong to this update.
    backend.run_pass(samples, loss_fn, backward=backward, entropy_grad=objective.needs_entropy_grad, proceed=proceed)
    routing_totals = _routing_totals(backend)  # Every pipeline stage has layers of its own.
    if not (backend.is_output_rank and losses):
        return RankMetrics(totals=routing_totals)

    # The host waits for the device only once, for all sums together.
    joined = {name: torch.cat(values) for name, values in metric_values.items()}
    sums = [values.sum(dtype=torch.float64) for values in (torch.cat(losses), *joined.values())]
    loss, *metric_sums = torch.stack(sums).tolist()
    totals = {name: (total, len(joined[name])) for name, total in zip(joined, metric_sums, strict=True)}
    return RankMetrics(loss, totals | routing_totals)


def _routing_totals(backend: Backend) -> dict[str, tuple[float, int]]:
    counts = backend.router_replay.take_counts()
    differing, replayed = (0, 0) if counts is None else counts.tolist()
    return {"routeMismatchShare": (differing, replayed)} if replayed else {}


def _without_scores(sample: Sample) -> Sample:
    """Returns the sample without a teacher's scores, for which a backend would compute further outputs."""
    return replace(sample, completion=replace(sample.completion, scores=None)) if sample.completion.scores else sample


def _without_routes(sample: Sample) -> Sample:
    return replace(sample, completion=replace(sample.completion, routes=None))


def _plain_samples(micro_batches: MicroBatches) -> list[list[Sample]]:
    return [[training_sample.sample for training_sample in micro_batch] for micro_batch in micro_batches]


def _prefixed(prefix: str, shards: list[Shard]) -> list[Shard]:
    return [replace(shard, name=f"{prefix}{shard.name}") for shard in shards]


def _require_finite_weights(backend: Backend, role: ModelRole) -> None:
    """Raises if a weight is not finite. Skipping updates cannot mend it, and it must reach no engine or checkpoint."""
    if not all(shard.tensor.isfinite().all() for shard in backend.shards()):
        raise FloatingPointError(f"some weights of the {role} are not finite")
