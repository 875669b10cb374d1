"""The indices with which attention keeps the samples of a micro-batch apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from nrl_trainer.backends.image_attention import ImageSpans
from nrl_trainer.devices import upload


@dataclass(frozen=True)
class AttentionSegments:
    """How a micro-batch divides into segments, worked out once for all layers.

    A segment may continue a shared prefix. Its keys are then the prefix's followed by its own, so it has more keys than
    queries, and the causal mask is aligned with the last of each.
    """

    lengths: list[int]
    prefixes: list[int | None]  # For each segment, the index of the shared prefix that it continues.
    query_offsets: Tensor  # [segment + 1], FlashAttention's `cu_seqlens_q`.
    key_offsets: Tensor  # [segment + 1], its `cu_seqlens_k`.
    key_rows: Tensor | None  # For each key, the token that it comes from. None where nothing is shared.
    max_queries: int
    max_keys: int
    images: ImageSpans | None = None  # Only where an image's tokens see each other.

    @classmethod
    def of(cls, lengths: list[int], prefixes: list[int | None] | None, device: torch.device) -> "AttentionSegments":
        """Builds the indices on `device`.

        With `prefixes`, even if all are None, keys are gathered. So a compiled layer meets only one case.
        """
        rows = torch.arange(sum(lengths)).split(lengths)
        prefix_indices: list[int | None] = prefixes or [None] * len(lengths)
        key_rows = [
            segment_rows if prefix is None else torch.cat([rows[prefix], segment_rows])
            for segment_rows, prefix in zip(rows, prefix_indices, strict=True)
        ]
        key_lengths = [len(keys) for keys in key_rows]
        return cls(
            lengths=lengths,
            prefixes=prefix_indices,
            query_offsets=_offsets(lengths, device),
            key_offsets=_offsets(key_lengths, device),
            key_rows=_upload_dynamic(torch.cat(key_rows), device) if prefixes else None,
            max_queries=DynamicInt(max(lengths)),
            max_keys=DynamicInt(max(key_lengths)),
        )


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return _upload_dynamic(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


def _upload_dynamic(vector: Tensor, device: torch.device) -> Tensor:
    """Uploads a vector, and keeps a compiled layer from taking its length for a constant, as a `DynamicInt` does."""
    vector = upload(vector, device)
    torch._dynamo.maybe_mark_dynamic(vector, 0)
    return vector
