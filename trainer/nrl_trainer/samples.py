"""What passes between engines and backends. It holds token ids only, so that no text is tokenized twice."""

import hashlib
from dataclasses import dataclass
from itertools import compress

Images = tuple[bytes, ...]  # Image files, in the order of their places in the prompt.


@dataclass(frozen=True)
class Request:
    """What an engine needs to sample one completion."""

    prompt: list[int]
    seed: int
    group: int = 0  # It tells apart two rows of a batch that have the same prompt.
    temperature: float | None = None  # None is `rollout.temperature`, and 0 takes the likeliest token.
    max_tokens: int | None = None  # None is `rollout.maxNewTokens`.
    stop: tuple[str, ...] = ()  # In addition to `rollout.stop`.
    images: Images = ()


@dataclass(frozen=True)
class Completion:
    """The tokens that follow a prompt. In a conversation of several turns, those of tools and users are among them."""

    tokens: list[int]
    logprobs: list[float]  # The engine's, one for each token. A demonstration has none.
    truncated: bool = False  # Whether it ran into a limit on its length.
    weight_version: int = 0  # That of the oldest weights that sampled any of it.
    temperature: float = 1.0
    loss_mask: list[bool] | None = None  # Which tokens are the assistant's, and so are learned. None is all.

    @property
    def num_loss_tokens(self) -> int:
        return len(self.tokens) if self.loss_mask is None else sum(self.loss_mask)

    @property
    def rollout_logprobs(self) -> list[float]:
        """The engine's log-probs of the tokens that are learned."""
        return self.logprobs if self.loss_mask is None else list(compress(self.logprobs, self.loss_mask))


@dataclass(frozen=True)
class Sample:
    """One sequence for a training backend."""

    prompt: list[int]
    completion: Completion
    images: Images = ()

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion.tokens)


def derive_seed(*parts: object) -> int:
    """Returns a seed that depends on `parts` alone, and not on which process asks or on what it did before."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
