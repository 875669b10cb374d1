"""A rank's part of the models: the policy, and as the algorithm needs them, its reference and a critic."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from nrl_trainer.algorithms.objectives import Objective, TrainingSample
from nrl_trainer.algorithms.training_batch import ModelRole
from nrl_trainer.backends import optimizer_state
from nrl_trainer.backends.fsdp.lora import SupportsLora
from nrl_trainer.backends.offloadable_model import OffloadableModel, StateGroup
from nrl_trainer.backends.protocol import (
    Backend,
    BackendConfig,
    CheckpointContents,
    PassAborted,
    ProceedFn,
    RankMetrics,
    TensorKind,
    always,
)
from nrl_trainer.backends.reference import ReferenceModel
from nrl_trainer.weights.host_buffer import HostBuffer
from nrl_trainer.weights.rounding import stochastically_rounded
from nrl_trainer.weights.shards import Shard

MicroBatches = Sequence[Sequence[TrainingSample]]
REFERENCE = "reference/"  # Before its weights' names in a checkpoint.


class ModelState:
    """All ranks make each call together."""

    def __init__(
        self, kind: Callable[[BackendConfig], Backend], config: BackendConfig, proceed: ProceedFn = always
    ) -> None:
        self.policy = kind(config)
        self.host_buffer = HostBuffer()
        self._config = config
        self._proceed = proceed
        self._models = {"policy": OffloadableModel(self.policy, self.host_buffer)}
        if config.critic_path:
            critic = replace(config, model_path=config.critic_path, lora=None, is_critic=True)
            self._models["critic"] = OffloadableModel(kind(critic), self.host_buffer)
        self._reference: ReferenceModel | None = None
        if config.has_reference:
            self.snapshot_reference()
        self.offload_idle_state()

    def compute_logprobs(self, packs: MicroBatches, which: ModelRole) -> list[list[list[float]]] | None:
        """For each lesson of each pack, its log-probs or values. None unless this rank speaks for its share."""
        columns: list[Tensor] = []

        def note(_: int, outputs: Tensor) -> Tensor:
            columns.append(outputs[:, 0])
            return outputs.sum()

        samples = [[lesson.sample for lesson in pack] for pack in packs]
        with self._using(which) as model:
            model.backend.run_pass(samples, note, backward=False, proceed=self._proceed)
        if not model.backend.is_output_rank:
            return None
        lengths = [sample.completion.num_loss_tokens for pack in samples for sample in pack]
        found = iter(torch.cat(columns).cpu().split(lengths) if lengths else ())
        return [[next(found).tolist() for _ in pack] for pack in samples]

    def train_step(
        self, packs: MicroBatches, which: ModelRole, objective: Objective, rate: float | None
    ) -> RankMetrics:
        """Without a `rate` it only measures."""
        with self._using(which) as model:
            tally = accumulate_gradients(
                model.backend, packs, objective, backward=rate is not None, proceed=self._proceed
            )
            if rate is None:
                return tally
            model.restore(StateGroup.MOMENTS)
            grad_norm = model.backend.optimizer_step(rate)
            model.note_change()
            if not math.isfinite(grad_norm):
                _require_finite_weights(model.backend, which)
            return replace(tally, grad_norm=grad_norm)

    def snapshot_reference(self) -> None:
        self._models["policy"].restore(StateGroup.WEIGHTS)
        if self._reference:
            self._reference.take_the_policys_weights()
        else:
            on_host = self._config.gpu and not self._config.plan.reference_on_device
            self._reference = ReferenceModel(self.policy, self.host_buffer, on_host=on_host)

    def reset_optimizer(self) -> None:
        """As if the run had begun with these weights."""
        self._models["policy"].restore(StateGroup.WEIGHTS | StateGroup.MOMENTS)
        for optimizer in self.policy.optimizers:
            optimizer_state.reset(optimizer)
        self._models["policy"].note_change()
        if self._reference:
            self.snapshot_reference()
        self.offload_idle_state()

    @property
    def swaps_models(self) -> bool:
        """The device has room for only one model's state."""
        return self._config.training.offload and "critic" in self._models

    def checkpoint_shards(self, contents: CheckpointContents, *, adopt: bool = False) -> Iterator[list[Shard]]:
        """Of one model after the other, under the names in a checkpoint. With `adopt`, the caller writes to them.

        They stay valid until `settle`, or if the models take turns, until the next are asked for.
        """
        found: list[Shard] = []
        if self._reference and contents.reference:
            found = [replace(each, name=f"{REFERENCE}{each.name}") for each in self._reference.shards]
            if adopt:
                self._reference.note_change()
        for prefix, model, updates in self._saved(contents):
            self._bring(model, StateGroup.ALL)
            parts: tuple[TensorKind, ...] = ("weight",) if updates is None else ("weight", *optimizer_state.MOMENTS)
            for optimizer in model.backend.optimizers if updates is not None else ():
                optimizer_state.allocate(optimizer)
            for part in parts:
                found += [replace(each, name=f"{prefix}{part}/{each.name}") for each in model.backend.shards(part)]
            yield found
            found = []
            if adopt:
                model.note_change()
                model.backend.sync_model_params()
                for optimizer in model.backend.optimizers:
                    optimizer_state.set_steps(optimizer, updates or 0)
        self._bring(self._models["policy"], StateGroup.FOR_A_PASS)

    def offload_idle_state(self) -> None:
        """With `offload`, only the policy's weights stay on the device."""
        if self._config.training.offload:
            self._models["policy"].offload(StateGroup.MOMENTS)
            if critic := self._models.get("critic"):
                critic.offload(StateGroup.ALL)

    def engine_shards(self) -> list[Shard]:
        """What the engines get."""
        if self._config.sends_adapter:
            self._models["policy"].restore(StateGroup.WEIGHTS)
            return self.policy.shards()
        pieces = self.export_shards()
        if self._config.lora and self._config.precision == "bfloat16":
            return [stochastically_rounded(piece) if piece.compute else piece for piece in pieces]
        return pieces

    def export_shards(self) -> list[Shard]:
        """The whole policy, with any adapter merged into it."""
        self._models["policy"].restore(StateGroup.WEIGHTS)
        adapters = self.policy.adapters if isinstance(self.policy, SupportsLora) else None
        return adapters.merged() if adapters else self.policy.shards()

    def offload(self, *, weights: bool) -> None:
        """For an engine, until the next call. Without `weights`, those that it needs stay."""
        for name, model in self._models.items():
            model.offload(StateGroup.ALL if weights or name != "policy" else ~StateGroup.WEIGHTS)
        if not weights:
            self._models["policy"].restore(StateGroup.WEIGHTS)

    def _saved(self, contents: CheckpointContents) -> Iterator[tuple[str, OffloadableModel, int | None]]:
        yield "", self._models["policy"], contents.updates
        if contents.critic_updates is not None:
            yield "critic/", self._models["critic"], contents.critic_updates

    def _bring(self, model: OffloadableModel, state: StateGroup) -> None:
        for other in self._models.values():
            if self._config.training.offload and other is not model:
                other.offload(StateGroup.ALL)
        model.restore(state)

    @contextmanager
    def _using(self, which: ModelRole) -> Iterator[OffloadableModel]:
        model = self._models["critic" if which == "critic" else "policy"]
        self.offload_idle_state()
        self._bring(model, StateGroup.FOR_A_PASS)
        assert self._reference or which != "reference", "this run has no reference model"
        swap = self._reference.in_the_policys_place() if self._reference and which == "reference" else nullcontext()
        try:
            with swap:
                yield model
        except PassAborted:  # Unlike another error, it comes on all ranks, so they can still work together.
            model.backend.sync_model_params()
            self._after_a_pass()
            raise
        self._after_a_pass()

    def _after_a_pass(self) -> None:
        self.offload_idle_state()
        self._models["policy"].restore(StateGroup.FOR_A_PASS)


def _require_finite_weights(backend: Backend, which: ModelRole) -> None:
    """Skipping updates cannot mend such weights, and they must reach no engine and no checkpoint."""
    if not all(piece.tensor.isfinite().all() for piece in backend.shards()):
        raise FloatingPointError(f"some weights of the {which} are not finite")


def accumulate_gradients(
    backend: Backend, packs: MicroBatches, objective: Objective, *, backward: bool = True, proceed: ProceedFn = always
) -> RankMetrics:
    """Leaves the gradient. The host waits for the device only once, for all sums together."""
    losses: list[Tensor] = []
    metrics: dict[str, list[Tensor]] = {}

    def term(at: int, outputs: Tensor) -> Tensor:
        if not packs[at]:
            return outputs.sum()
        loss, tallies = objective(outputs, packs[at])
        losses.append(loss.detach().reshape(1))
        for name, values in tallies.items():
            metrics.setdefault(name, []).append(values.detach())
        return loss

    samples = [[lesson.sample for lesson in pack] for pack in packs]
    backend.run_pass(samples, term, backward=backward, entropy=objective.learns_entropy, proceed=proceed)
    if not (backend.is_output_rank and losses):
        return RankMetrics()
    columns = [torch.cat(parts) for parts in (losses, *metrics.values())]
    loss, *sums = torch.stack([column.sum(dtype=torch.float64) for column in columns]).tolist()
    counts = [len(column) for column in columns[1:]]
    return RankMetrics(loss, dict(zip(metrics, zip(sums, counts, strict=True), strict=True)))
