"""A rank's part of the models: the policy, and as the algorithm needs them, its reference and a critic."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nrl_trainer.algorithms.lessons import Which
from nrl_trainer.algorithms.objectives import Lesson, Objective
from nrl_trainer.backends import adam
from nrl_trainer.backends.adapters import Adaptable
from nrl_trainer.backends.protocol import Backend, BackendConfig, Contents, Part, Tally
from nrl_trainer.parking import Parking
from nrl_trainer.weights.pieces import Piece

Packs = Sequence[Sequence[Lesson]]


@dataclass
class _Model:
    backend: Backend
    body: Parking = field(default_factory=Parking)
    moments: Parking = field(default_factory=Parking)

    def park_moments(self) -> None:
        self.moments.park(adam.moments(self.backend.optimizers))

    def park(self, *, weights: bool) -> None:
        self.park_moments()
        self.body.offload(self.backend.memory(), weights=weights)


class Trainee:
    """All ranks make each call together."""

    def __init__(self, kind: Callable[[BackendConfig], Backend], config: BackendConfig) -> None:
        self.policy = kind(config)
        self._offload, self._models = config.training.offload, {"policy": _Model(self.policy)}
        if config.critic_path:
            critic = replace(config, model_path=config.critic_path, lora=None, is_critic=True)
            self._models["critic"] = _Model(kind(critic))
        # Only numbers, on the host. They take the policy's place for a pass, so no second model is built.
        self._reference: list[Piece] = []
        if config.has_reference:
            self.become_the_reference()
        self.settle()

    def read(self, packs: Packs, which: Which) -> list[list[list[float]]] | None:
        """For each lesson of each pack, its log-probs or values. None unless this rank speaks for its share."""
        found: list[list[list[float]]] = []

        def note(at: int, outputs: Tensor) -> Tensor:
            lengths = [lesson.sample.reply.own_count for lesson in packs[at]]
            found.append([each.tolist() for each in outputs[:, 0].cpu().split(lengths)] if lengths else [])
            return outputs.sum()

        with self._using(which) as model:
            model.backend.run([[lesson.sample for lesson in pack] for pack in packs], note, backward=False)
        return found if model.backend.speaks else None

    def learn(self, packs: Packs, which: Which, objective: Objective, rate: float | None) -> Tally:
        """Without a `rate` it only measures."""
        with self._using(which) as model:
            tally = accumulate(model.backend, packs, objective, backward=rate is not None)
            if rate is None:
                return tally
            model.moments.restore()
            return replace(tally, grad_norm=model.backend.step(rate))

    def become_the_reference(self) -> None:
        self._models["policy"].body.restore()
        self._reference = _on_the_host(self.policy.pieces())

    def start_afresh(self) -> None:
        """As if the run had begun with these weights."""
        self._models["policy"].moments.restore()
        for optimizer in self.policy.optimizers:
            adam.reset(optimizer)
        if self._reference:
            self.become_the_reference()
        self.settle()

    @property
    def takes_turns(self) -> bool:
        """The device has room for only one model's state."""
        return self._offload and "critic" in self._models

    def state(self, contents: Contents, *, adopt: bool = False) -> Iterator[list[Piece]]:
        """Of one model after the other, under the names in a checkpoint. With `adopt`, the caller writes to them.

        They stay valid until `settle`, or if the models take turns, until the next are asked for.
        """
        found = [replace(each, name=f"reference/{each.name}") for each in self._reference if contents.reference]
        for prefix, model, updates in self._saved(contents):
            self._bring(model)
            model.moments.restore()
            parts: tuple[Part, ...] = ("weight",) if updates is None else ("weight", *adam.MOMENTS)
            for optimizer in model.backend.optimizers if updates is not None else ():
                adam.allocate(optimizer)
            for part in parts:
                found += [replace(each, name=f"{prefix}{part}/{each.name}") for each in model.backend.pieces(part)]
            yield found
            found = []
            if adopt:
                model.backend.adopt_weights()
                for optimizer in model.backend.optimizers:
                    adam.set_steps(optimizer, updates or 0)
        self._bring(self._models["policy"])

    def settle(self) -> None:
        """With `offload`, only the policy's weights stay on the device."""
        if self._offload:
            self._models["policy"].park_moments()
            if critic := self._models.get("critic"):
                critic.park(weights=True)

    def published(self) -> list[Piece]:
        """What the engines and the exported model get."""
        adapters = self.policy.adapters if isinstance(self.policy, Adaptable) else None
        return adapters.merged() if adapters else self.policy.pieces()

    def make_way(self, *, weights: bool) -> None:
        """For an engine, until the next call. Without `weights`, those that it needs stay."""
        if not weights:
            self._models["policy"].body.restore()
        for name, model in self._models.items():
            model.park(weights=weights or name != "policy")

    def _saved(self, contents: Contents) -> Iterator[tuple[str, _Model, int | None]]:
        yield "", self._models["policy"], contents.updates
        if contents.critic_updates is not None:
            yield "critic/", self._models["critic"], contents.critic_updates

    def _bring(self, model: _Model) -> None:
        for other in self._models.values():
            if self._offload and other is not model:
                other.park(weights=True)
        model.body.restore()

    @contextmanager
    def _using(self, which: Which) -> Iterator[_Model]:
        policy, model = self._models["policy"], self._models["critic" if which == "critic" else "policy"]
        self.settle()
        self._bring(model)
        own = _on_the_host(self.policy.pieces()) if which == "reference" else None
        if own is not None:
            self._wear(self._reference)
        yield model
        if own is not None:
            self._wear(own)
        self.settle()
        policy.body.restore()

    @torch.no_grad()
    def _wear(self, weights: list[Piece]) -> None:
        for piece, other in zip(self.policy.pieces(), weights, strict=True):
            piece.tensor.copy_(other.tensor)
        self.policy.adopt_weights()


def accumulate(backend: Backend, packs: Packs, objective: Objective, *, backward: bool = True) -> Tally:
    """Leaves the gradient."""
    losses: list[Tensor] = []
    sums: dict[str, list[tuple[Tensor, int]]] = {}

    def term(at: int, outputs: Tensor) -> Tensor:
        if not packs[at]:
            return outputs.sum()
        loss, tallies = objective(outputs, packs[at])
        losses.append(loss.detach())
        for name, values in tallies.items():
            sums.setdefault(name, []).append((values.detach().sum(), len(values)))
        return loss

    samples = [[lesson.sample for lesson in pack] for pack in packs]
    backend.run(samples, term, backward=backward, entropy=objective.learns_entropy)
    if not backend.speaks:
        return Tally()
    totals = {name: (sum(float(each) for each, _ in some), sum(n for _, n in some)) for name, some in sums.items()}
    return Tally(sum(map(float, losses)), totals)


def _on_the_host(pieces: list[Piece]) -> list[Piece]:
    return [replace(piece, tensor=piece.tensor.to("cpu", copy=True)) for piece in pieces]
