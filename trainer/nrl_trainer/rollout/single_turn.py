"""From prompts to episodes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.models import thinking
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.samples import Completion, Request, Sample, derive_seed


@dataclass(frozen=True)
class RolloutRequest:
    prompts: Sequence[Prompt]
    size: int  # Episodes for each prompt.
    seed: tuple[object, ...]  # With the row and the episode, it fixes all that is random.
    temperature: float | None = None

    @property
    def turn(self) -> int:
        """For `EngineRouter.submit`."""
        return derive_seed(*self.seed)


class Sampler(Protocol):
    def submit(self, order: RolloutRequest) -> int:
        """Returns at once, with a ticket. Several orders may be under way."""

    def collect(self, ticket: int, meanwhile: Callable[[bool], None]) -> list[Group]:
        """A group for each prompt, without the episodes that failed. `meanwhile` is as for `EngineRouter.collect`."""

    def close(self) -> None:
        """Gives up all orders, without waiting."""


class SingleTurnSampler:
    def __init__(
        self, rollouts: EngineRouter, tokenizer: Any, reply_prefix: str | None, stop_tokens: Collection[int]
    ) -> None:
        self._rollouts = rollouts
        self._tokenizer = tokenizer
        self._prefix = reply_prefix or ""
        self._orders: dict[int, RolloutRequest] = {}
        # Rewards must see where the thinking ends, also where its marks are special tokens.
        added = tokenizer.added_tokens_decoder.items()
        self._hidden = {key for key, token in added if token.special and not thinking.is_mark(token.content)}
        self._hidden.update(stop_tokens)  # A token that ends a turn need not be marked as special.

    def submit(self, order: RolloutRequest) -> int:
        groups = [
            [
                Request(each.tokens, derive_seed(*order.seed, row, at), row, order.temperature, images=each.images)
                for at in range(order.size)
            ]
            for row, each in enumerate(order.prompts)
        ]
        ticket = self._rollouts.new_batch()
        self._orders[ticket] = order
        self._rollouts.submit(ticket, groups, order.turn)
        return ticket

    def collect(self, ticket: int, meanwhile: Callable[[bool], None]) -> list[Group]:
        batch = zip(self._orders.pop(ticket).prompts, self._rollouts.collect(ticket, meanwhile), strict=True)
        return [self._group(prompt, replies) for prompt, replies in batch]

    def close(self) -> None:
        self._orders.clear()

    def _group(self, prompt: Prompt, replies: Sequence[Completion]) -> Group:
        opened = thinking.opened_by_prompt(self._tokenizer, prompt.tokens, self._prefix)
        episodes = []
        for reply in replies:
            text = self._prefix + self._tokenizer.decode([token for token in reply.tokens if token not in self._hidden])
            episodes.append(Episode((Sample(prompt.tokens, reply, prompt.images),), text, starts_in_thinking=opened))
        return Group(prompt, episodes)
