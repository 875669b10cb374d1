"""What passes between engines and backends. It holds token ids only, so that no text is tokenized twice.

A field with a number for each token takes any sequence, and keeps it as a `CompactArray`.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nrl_trainer import arrays

Images = tuple[bytes, ...]  # Image files, in the order of their places in the prompt.


@dataclass(frozen=True)
class SamplingFilter:
    """Top-k and then top-p, which limit sampling to the likeliest tokens. The defaults keep all tokens."""

    top_p: float = 1.0
    top_k: int = 0

    @property
    def keeps_all(self) -> bool:
        return self.top_p == 1 and not self.top_k


@dataclass(frozen=True)
class Scoring:
    """Has an engine return its log-probs of some of a prompt's own tokens, and sample nothing."""

    positions: Sequence[int]
    top_k: int = 0  # It also returns this many of the likeliest tokens at each position.

    def __post_init__(self) -> None:
        arrays.compact_field(self, "positions", arrays.ints)


@dataclass(frozen=True)
class TokenScores:
    """A model's log-probs of given tokens, at a temperature of 1. The tables are plain bytes, as in `Routes`."""

    logprobs: Sequence[float]
    top_k: int = 0
    top_tokens: bytes = field(default=b"", repr=False)  # In int32, as [token, top_k].
    top_logprobs: bytes = field(default=b"", repr=False)  # In float32, likewise.

    def __post_init__(self) -> None:
        arrays.compact_field(self, "logprobs", arrays.floats)


@dataclass(frozen=True)
class Request:
    """What an engine needs to sample one completion, or to score given tokens."""

    prompt: Sequence[int]
    seed: int
    group: int = 0  # It tells apart two rows of a batch that have the same prompt.
    temperature: float | None = None  # None is `rollout.temperature`, and 0 takes the likeliest token.
    max_tokens: int | None = None  # None is `rollout.maxNewTokens`.
    stop: tuple[str, ...] = ()  # In addition to `rollout.stop`.
    images: Images = ()
    eval_filter: SamplingFilter | None = None  # An evaluation's, in place of `rollout.topP` and `rollout.topK`.
    scoring: Scoring | None = None  # The result is then an empty completion with `scores`.
    wants_text: bool = False  # Whether the engine should decode the completion, if it has a decoder.

    def __post_init__(self) -> None:
        arrays.compact_field(self, "prompt", arrays.ints)


@dataclass(frozen=True)
class Routes:
    """The experts that an engine chose, for each token that it read: the prompt, and the completion but for its last.

    They are plain bytes, since Ray would keep an array pinned in its object store.
    """

    data: bytes = field(repr=False)  # The experts' indices, as [token, layer, choice]. Dense layers have zeros.
    dtype: str
    num_layers: int
    top_k: int

    def extended(self, later: "Routes") -> "Routes":
        """Adds the further tokens of a later turn. The earlier ones keep the routes with which they were sampled."""
        return Routes(self.data + later.data[len(self.data) :], self.dtype, self.num_layers, self.top_k)

    @classmethod
    def of(cls, experts: Any) -> "Routes":
        """Takes a NumPy array of [token, layer, choice]."""
        return cls(experts.tobytes(), experts.dtype.name, *experts.shape[1:])


class VersionSpan(NamedTuple):
    """A number of learned tokens in a row, which the weights of one version have sampled."""

    version: int
    tokens: int


@dataclass(frozen=True)
class Completion:
    """The tokens that follow a prompt. In a conversation of several turns, those of tools and users are among them."""

    tokens: Sequence[int]
    logprobs: Sequence[float]  # The engine's, one for each token. A demonstration has none.
    truncated: bool = False  # Whether it ran into a limit on its length.
    weight_version: int = 0  # That of the oldest weights that sampled any of it.
    temperature: float = 1.0
    loss_mask: Sequence[bool] | None = None  # Which tokens are the assistant's, and so are learned. None is all.
    routes: Routes | None = None  # Only under router replay.
    sampling_filter: SamplingFilter | None = None  # None if it was sampled from all tokens.
    # For each token, how many tokens that filter kept. It is 0 where the engine has not counted them.
    kept_counts: Sequence[int] | None = None
    scores: TokenScores | None = None  # A teacher's, of the tokens that are learned.
    reward: float | None = None  # It is all that the engine of a reward model returns.
    # Where newer weights than `weight_version` took over: the index of their first token, and their version.
    version_changes: tuple[tuple[int, int], ...] = ()
    text: str | None = field(default=None, repr=False, compare=False)  # An engine's, until `take_text`.
    num_loss_tokens: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        arrays.compact_field(self, "tokens", arrays.ints)
        arrays.compact_field(self, "logprobs", arrays.floats)
        arrays.compact_field(self, "loss_mask", arrays.bools)
        arrays.compact_field(self, "kept_counts", arrays.ints)
        object.__setattr__(self, "num_loss_tokens", self._num_learned(0, len(self.tokens)))

    @property
    def version_spans(self) -> list[VersionSpan]:
        """Which weights sampled the tokens that are learned, in their order."""
        starts = [(0, self.weight_version), *self.version_changes, (len(self.tokens), 0)]
        spans = []
        for (start, version), (end, _) in pairwise(starts):
            if num_tokens := self._num_learned(start, end):
                spans.append(VersionSpan(version, num_tokens))
        return spans

    @property
    def learned_tokens(self) -> Sequence[int]:
        if self.loss_mask is None:
            return self.tokens
        return arrays.ints(np.asarray(self.tokens)[np.asarray(self.loss_mask)])

    @property
    def rollout_logprobs(self) -> Sequence[float]:
        """The engine's log-probs of the tokens that are learned."""
        if self.loss_mask is None or not self.logprobs:
            return self.logprobs
        return arrays.floats(np.asarray(self.logprobs)[np.asarray(self.loss_mask)])

    def take_text(self) -> str | None:
        """Removes and returns the text, which no rank needs. A copy without it would cost the driver more time."""
        text = self.text
        object.__setattr__(self, "text", None)
        return text

    def _num_learned(self, start: int, end: int) -> int:
        return end - start if self.loss_mask is None else int(np.count_nonzero(np.asarray(self.loss_mask)[start:end]))


@dataclass(frozen=True)
class Sample:
    """One sequence for a training backend."""

    prompt: Sequence[int]
    completion: Completion
    images: Images = ()

    def __post_init__(self) -> None:
        arrays.compact_field(self, "prompt", arrays.ints)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion.tokens)

    def unfiltered(self) -> "Sample":
        """Returns the sample whose log-probs are those among all tokens, whatever top-p and top-k have kept."""
        return replace(self, completion=replace(self.completion, sampling_filter=None, kept_counts=None))


def derive_seed(*parts: object) -> int:
    """Returns a seed that depends on `parts` alone, and not on which process asks or on what it did before."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
