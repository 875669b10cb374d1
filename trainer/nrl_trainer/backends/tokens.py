"""A pack as one sequence, with no padding but what a layout needs in order to divide it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from nrl_trainer.samples import Sample


@dataclass(frozen=True)
class Tokens:
    """The tensors have an entry for each input."""

    lengths: list[int]  # Of the samples, always for the whole pack.
    learned_count: int  # Likewise.
    inputs: Tensor
    positions: Tensor
    learned: Tensor  # Whether one of the reply's own tokens follows. Only then do the next three count.
    targets: Tensor
    temperatures: Tensor
    places: Tensor  # Among the learned tokens of the whole pack.

    @classmethod
    def of(cls, pack: Sequence[Sample], device: torch.device, each: int = 1, total: int = 1) -> "Tokens":
        """Each sample is padded to a multiple of `each`, and the pack to one of `total`, which `each` divides."""
        lengths = [len(sample) - 1 + -(len(sample) - 1) % each for sample in pack]
        if rest := -sum(lengths) % total if pack else total:
            lengths.append(rest)
        inputs, targets = torch.zeros(2, sum(lengths), dtype=torch.long)
        temperatures = torch.ones(sum(lengths))
        learned, start = torch.zeros(sum(lengths), dtype=torch.bool), 0
        for sample, length in zip(pack, lengths, strict=False):
            end, reply = start + len(sample) - 1, sample.reply
            inputs[start:end] = torch.tensor(sample.prompt + reply.tokens[:-1])
            span = slice(end - len(reply.tokens), end)
            learned[span] = True if reply.own is None else torch.tensor(reply.own)
            targets[span], temperatures[span] = torch.tensor(reply.tokens), reply.temperature
            start += length
        positions = torch.cat([torch.arange(length) for length in lengths])
        tensors = (inputs, positions, learned, targets, temperatures, learned.cumsum(0) - 1)
        return cls(lengths, int(learned.sum()), *(tensor.to(device) for tensor in tensors))

    def __getitem__(self, index: slice | Tensor) -> "Tokens":
        return replace(self, **{field.name: getattr(self, field.name)[index] for field in fields(self)[2:]})

    def stretch(self, rank: int, ranks: int) -> slice:
        """One of `ranks` equal stretches."""
        size = len(self.inputs) // ranks
        return slice(rank * size, (rank + 1) * size)

    def zigzag(self, rank: int, ranks: int) -> "Tokens":
        """An early and a late stretch of each sample, which evens out the cost of causal attention."""
        if ranks == 1:
            return self
        samples = torch.arange(len(self.inputs), device=self.inputs.device).split(self.lengths)
        return self[torch.cat([sample.view(2 * ranks, -1)[at] for sample in samples for at in (rank, -1 - rank)])]
