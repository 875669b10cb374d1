"""A pack as one sequence, with no padding but what a layout needs in order to divide it.

All indexing is worked out here, on the host. A boolean mask on a GPU would make the host wait for it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from nrl_trainer.devices import upload
from nrl_trainer.samples import Completion, Sample


@dataclass(frozen=True)
class Targets:
    """The tokens that a rank computes a loss for. The tensors are on its device, with an entry for each token."""

    rows: Tensor  # Of the rank's inputs, the one that predicts it.
    tokens: Tensor
    temperatures: Tensor
    places: Tensor  # Among the targets of the whole micro-batch.
    total: int  # The targets of the whole micro-batch.


@dataclass(frozen=True)
class PackedBatch:
    """The tensors are on the host, and have an entry for each input.

    A segment is a sample; or the stem that samples of one prompt share, or the rest of one of those. A stem lacks the
    prompt's last token, so that each input has one target.
    """

    lengths: list[int]  # Of the segments, always for the whole pack.
    stems: list[int | None]  # For each segment, the one that it continues.
    learned_count: int  # Also of the whole pack.
    inputs: Tensor
    positions: Tensor
    learned: Tensor  # Whether one of the reply's own tokens follows. Only then do the next three count.
    targets: Tensor
    temperatures: Tensor
    places: Tensor  # Among the learned tokens of the whole pack.

    @classmethod
    def of(cls, pack: Sequence[Sample], each: int = 1, total: int = 1, *, share: bool = False) -> "PackedBatch":
        """Each segment is padded to a multiple of `each`, and the pack to one of `total`, which `each` divides."""
        assert each == 1 or not share, "a stem cannot be padded"
        segments = list(_segments(pack, share))
        lengths = [len(segment.inputs) + -len(segment.inputs) % each for segment in segments]
        stems = [segment.stem for segment in segments]
        if rest := -sum(lengths) % total if pack else total:
            lengths.append(rest)
            stems.append(None)
        inputs, targets = torch.zeros(2, sum(lengths), dtype=torch.long)
        temperatures = torch.ones(sum(lengths))
        learned = torch.zeros(sum(lengths), dtype=torch.bool)
        start = 0
        for (tokens, reply, _), length in zip(segments, lengths, strict=False):
            end = start + len(tokens)
            inputs[start:end] = torch.tensor(tokens)
            if reply:
                span = slice(end - len(reply.tokens), end)
                learned[span] = True if reply.loss_mask is None else torch.tensor(reply.loss_mask)
                targets[span] = torch.tensor(reply.tokens)
                temperatures[span] = reply.temperature
            start += length
        firsts = [0 if stem is None else lengths[stem] for stem in stems]
        positions = torch.cat([torch.arange(length) + first for length, first in zip(lengths, firsts, strict=True)])
        places = learned.cumsum(0) - 1
        return cls(lengths, stems, int(learned.sum()), inputs, positions, learned, targets, temperatures, places)

    def __getitem__(self, index: slice | Tensor) -> "PackedBatch":
        return replace(self, **{field.name: getattr(self, field.name)[index] for field in fields(self)[3:]})

    def targets_on(self, device: torch.device) -> Targets:
        rows = self.learned.nonzero()[:, 0]
        return Targets(
            rows=upload(rows, device),
            tokens=upload(self.targets[rows], device),
            temperatures=upload(self.temperatures[rows], device),
            places=upload(self.places[rows], device),
            total=self.learned_count,
        )

    def stretch(self, rank: int, ranks: int) -> slice:
        """One of `ranks` equal stretches."""
        size = len(self.inputs) // ranks
        return slice(rank * size, (rank + 1) * size)

    def zigzag(self, rank: int, ranks: int) -> "PackedBatch":
        """An early and a late stretch of each sample, which evens out the cost of causal attention."""
        if ranks == 1:
            return self
        samples = torch.arange(len(self.inputs)).split(self.lengths)
        return self[torch.cat([sample.view(2 * ranks, -1)[at] for sample in samples for at in (rank, -1 - rank)])]


class _Segment(NamedTuple):
    inputs: list[int]
    reply: Completion | None = None
    stem: int | None = None


def _segments(pack: Sequence[Sample], share: bool) -> Iterator[_Segment]:
    count = 0
    for prompt, some in groupby(pack, lambda sample: sample.prompt):
        replies = [sample.completion for sample in some]
        shared = len(prompt) - 1 if share and len(replies) > 1 else 0
        if shared:
            yield _Segment(prompt[:shared])
        yield from (
            _Segment(prompt[shared:] + reply.tokens[:-1], reply, count if shared else None) for reply in replies
        )
        count += bool(shared) + len(replies)
