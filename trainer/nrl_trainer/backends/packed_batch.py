"""A micro-batch as one sequence, with no padding but what a parallel layout needs in order to divide it.

The sequence is made of segments. Two samples with the prompt `a b c`, and the completions `x y` and `z`, become:

                without sharing        with a shared prefix
    inputs      a b c x | a b c        a b | c x | c
    positions   0 1 2 3 | 0 1 2        0 1 | 2 3 | 2
    targets     . . x y | . . z        . . | x y | z

A shared prefix lacks the prompt's last token, so that each input has one target. All indexing is worked out here, on
the host: a boolean mask on a GPU would make the host wait for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nrl_trainer import arrays
from nrl_trainer.backends.router_replay import NO_EXPERT
from nrl_trainer.devices import upload
from nrl_trainer.samples import Completion, Images, Routes, Sample


@dataclass(frozen=True)
class LossTargets:
    """The tokens that a rank computes a loss for. The tensors are [loss token], and on its device."""

    rows: Tensor  # Which of the rank's inputs predicts the token.
    tokens: Tensor
    temperatures: Tensor
    loss_indices: Tensor  # The token's index among the loss tokens of the whole micro-batch.
    total: int  # The number of loss tokens in the whole micro-batch.


@dataclass(frozen=True)
class PackedBatch:
    """A packed micro-batch, or one context-parallel rank's tokens of it. The tensors are [token], and on the host."""

    # These four always describe the whole micro-batch.
    lengths: list[int]  # The length of each segment.
    prefixes: list[int | None]  # For each segment, the index of the shared prefix that it continues.
    images: list[Images]  # For each segment, its sample's.
    num_loss_tokens: int

    inputs: Tensor
    positions: Tensor
    loss_mask: Tensor  # Whether a loss token follows this input. Only then do the next three count.
    targets: Tensor
    temperatures: Tensor
    loss_indices: Tensor  # The target's index among the loss tokens of the whole micro-batch.
    routes: Tensor | None  # [token, layer, choice], the experts that an engine chose. None if no sample has any.

    @classmethod
    def of(
        cls,
        samples: Sequence[Sample],
        *,
        segment_multiple: int = 1,
        total_multiple: int = 1,
        share_prompts: bool = False,
    ) -> "PackedBatch":
        """Packs the samples, and pads each segment and the whole. `segment_multiple` must divide `total_multiple`."""
        assert segment_multiple == 1 or not share_prompts, "a shared prefix cannot be padded"
        segments = _segments(samples, share_prompts)
        lengths = [len(segment.inputs) + -len(segment.inputs) % segment_multiple for segment in segments]
        prefixes = [segment.prefix for segment in segments]
        images = [segment.images for segment in segments]
        # An empty micro-batch still needs tokens, since its rank takes part in the others' collectives.
        padding = -sum(lengths) % total_multiple if samples else total_multiple
        if padding:
            lengths.append(padding)
            prefixes.append(None)
            images.append(())

        inputs, targets = torch.zeros(2, sum(lengths), dtype=torch.long)
        temperatures = torch.ones(sum(lengths))
        loss_mask = torch.zeros(sum(lengths), dtype=torch.bool)
        start = 0
        for segment, length in zip(segments, lengths, strict=False):
            end = start + len(segment.inputs)
            inputs[start:end] = _to_tensor(segment.inputs)
            if completion := segment.completion:
                span = slice(end - len(completion.tokens), end)
                loss_mask[span] = True if completion.loss_mask is None else _to_tensor(completion.loss_mask)
                targets[span] = _to_tensor(completion.tokens)
                temperatures[span] = completion.temperature
            start += length

        first_positions = [0 if prefix is None else lengths[prefix] for prefix in prefixes]
        positions = [torch.arange(length) + first for length, first in zip(lengths, first_positions, strict=True)]
        return cls(
            lengths=lengths,
            prefixes=prefixes,
            images=images,
            num_loss_tokens=int(loss_mask.sum()),
            inputs=inputs,
            positions=torch.cat(positions),
            loss_mask=loss_mask,
            targets=targets,
            temperatures=temperatures,
            loss_indices=loss_mask.cumsum(0) - 1,
            routes=_packed_routes(segments, lengths),
        )

    def __getitem__(self, index: slice | Tensor) -> "PackedBatch":
        return replace(
            self,
            inputs=self.inputs[index],
            positions=self.positions[index],
            loss_mask=self.loss_mask[index],
            targets=self.targets[index],
            temperatures=self.temperatures[index],
            loss_indices=self.loss_indices[index],
            routes=None if self.routes is None else self.routes[index],
        )

    def loss_targets(self, device: torch.device) -> LossTargets:
        """Picks out the loss tokens, and uploads them to `device`."""
        rows = self.loss_mask.nonzero()[:, 0]
        return LossTargets(
            rows=upload(rows, device),
            tokens=upload(self.targets[rows], device),
            temperatures=upload(self.temperatures[rows], device),
            loss_indices=upload(self.loss_indices[rows], device),
            total=self.num_loss_tokens,
        )

    def cp_slice(self, cp_rank: int, cp_size: int) -> slice:
        """A rank's tokens under FSDP's context parallelism, which cuts the sequence into equal slices."""
        length = len(self.inputs) // cp_size
        return slice(cp_rank * length, (cp_rank + 1) * length)

    def zigzag(self, cp_rank: int, cp_size: int) -> "PackedBatch":
        """A rank's tokens under Megatron's context parallelism.

        It gets an early and a late chunk of each sample, which evens out the cost of causal attention.
        """
        if cp_size == 1:
            return self
        indices = []
        for segment in torch.arange(len(self.inputs)).split(self.lengths):
            chunks = segment.view(2 * cp_size, -1)
            indices += [chunks[cp_rank], chunks[-1 - cp_rank]]
        return self[torch.cat(indices)]


class _Segment(NamedTuple):
    inputs: Sequence[int]
    completion: Completion | None = None  # A shared prefix has none.
    prefix: int | None = None
    routes: Routes | None = None  # Those of the whole sample. A shared prefix has its first sample's.
    images: Images = ()


def _to_tensor(numbers: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array(numbers))


def _segments(samples: Sequence[Sample], share_prompts: bool) -> list[_Segment]:
    """Cuts the samples into segments. Only neighbours share a prompt, and only one without images."""
    segments: list[_Segment] = []
    for (prompt, images), neighbours in groupby(samples, lambda sample: (sample.prompt, sample.images)):
        completions = [sample.completion for sample in neighbours]
        prefix_length = len(prompt) - 1 if share_prompts and len(completions) > 1 and not images else 0
        prefix = None
        if prefix_length:
            prefix = len(segments)
            segments.append(_Segment(prompt[:prefix_length], routes=completions[0].routes))
        for completion in completions:
            inputs = arrays.join_ints([prompt[prefix_length:], completion.tokens[:-1]])
            segments.append(_Segment(inputs, completion, prefix, completion.routes, images))
    return segments


def _packed_routes(segments: Sequence[_Segment], lengths: Sequence[int]) -> Tensor | None:
    """Lays the segments' routes out like their inputs. `lengths` include the padding."""
    first_routes = next((segment.routes for segment in segments if segment.routes), None)
    if not first_routes:
        return None
    row_shape = (first_routes.num_layers, first_routes.top_k)
    packed = np.full((sum(lengths), *row_shape), NO_EXPERT, dtype=np.int16)
    for segment, start in zip(segments, accumulate(lengths, initial=0), strict=False):
        if segment.routes:
            rows = np.frombuffer(segment.routes.data, segment.routes.dtype).reshape(-1, *row_shape)
            first_row = 0 if segment.prefix is None else len(segments[segment.prefix].inputs)
            rows = rows[first_row:] if segment.completion else rows[: len(segment.inputs)]
            assert len(rows) == len(segment.inputs), "an engine reports a route for each token that it has read"
            packed[start : start + len(rows)] = rows
    return torch.from_numpy(packed)
