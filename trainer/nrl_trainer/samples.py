"""What passes between engines, rewards and backends. Token ids only: text is never tokenized twice."""

import hashlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int
    group: int = 0  # Tells apart two rows of a batch with the same prompt.


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    logprobs: list[float]
    cut_off: bool
    weight_version: int


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    reply: Reply
    advantage: float

    def __len__(self) -> int:
        return len(self.prompt) + len(self.reply.tokens)


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, and not on which process asks or on what it did before."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
