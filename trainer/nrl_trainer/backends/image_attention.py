"""Attention for the families in which an image's tokens see each other, as Gemma 3's do.

Tensors are [1, head, token, dimension].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class _Span(NamedTuple):
    sample_start: int
    start: int
    end: int


@dataclass(frozen=True)
class ImageSpans:
    """Where the images of a micro-batch lie. A sample with images shares no prefix, so it is one segment."""

    spans: list[_Span]

    @classmethod
    def of(cls, image_mask: Tensor, lengths: Sequence[int]) -> "ImageSpans":
        """Takes each run of true values in `image_mask`, which is [token], for an image."""
        spans = []
        sample_masks = image_mask.cpu().split(list(lengths))
        for sample_start, sample_mask in zip(accumulate(lengths, initial=0), sample_masks, strict=False):
            start = sample_start
            for is_image, run in groupby(sample_mask.tolist()):
                end = start + len(list(run))
                if is_image:
                    spans.append(_Span(sample_start, start, end))
                start = end
        return cls(spans)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # It would be compiled anew for each list of spans.
def with_whole_images(
    causal_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    images: ImageSpans,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Computes the rows of the images' tokens again, each with the keys up to the end of its image."""
    group_size = query.shape[1] // key.shape[1]
    pieces = []
    text_start = 0
    for sample_start, start, end in images.spans:
        first_key = max(sample_start, start + 1 - window) if window else sample_start
        visible = torch.ones(end - start, end - first_key, dtype=torch.bool, device=query.device)
        if window:  # It reaches only backwards.
            visible.triu_(start - first_key + 1 - window)
        keys = key[:, :, first_key:end].repeat_interleave(group_size, dim=1)
        values = value[:, :, first_key:end].repeat_interleave(group_size, dim=1)
        pieces.append(causal_output[:, :, text_start:start])
        pieces.append(scaled_dot_product_attention(query[:, :, start:end], keys, values, visible, scale=scale))
        text_start = end
    return torch.cat([*pieces, causal_output[:, :, text_start:]], dim=2)
