"""What passes between engines and backends. Token ids only: text is never tokenized twice."""

import hashlib
from dataclasses import dataclass
from itertools import compress

Images = tuple[bytes, ...]  # Image files, in the order of their places in the prompt.


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int
    group: int = 0  # Tells apart two rows of a batch with the same prompt.
    temperature: float | None = None  # None is the rollout's, and 0 takes the likeliest token.
    max_tokens: int | None = None  # None is the rollout's.
    stop: tuple[str, ...] = ()  # Besides the rollout's.
    images: Images = ()


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    logprobs: list[float]  # The engine's, one for each token. Empty for a demonstration.
    truncated: bool = False
    weight_version: int = 0
    temperature: float = 1.0
    loss_mask: list[bool] | None = None  # Which tokens are the assistant's, and not a tool's or a user's. None is all.

    @property
    def num_loss_tokens(self) -> int:
        return len(self.tokens) if self.loss_mask is None else sum(self.loss_mask)

    @property
    def rollout_logprobs(self) -> list[float]:
        return self.logprobs if self.loss_mask is None else list(compress(self.logprobs, self.loss_mask))


@dataclass(frozen=True)
class Sample:
    """One sequence for a backend. Only the reply's own tokens are learned."""

    prompt: list[int]
    completion: Completion
    images: Images = ()

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion.tokens)


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, and not on which process asks or on what it did before."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
