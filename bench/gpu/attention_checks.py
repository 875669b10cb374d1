"""The GPU's attention kernels, held against a masked softmax in float64 at lengths that span many of their tiles."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.gpu.errors import CheckFailedError
from nrl_trainer.backends.attention import attend
from nrl_trainer.backends.attention_segments import AttentionSegments
from nrl_trainer.backends.blockwise_attention import ScoreOptions
from nrl_trainer.backends.image_attention import ImageSpans
from nrl_trainer.devices import avoid_cudnn_attention

# Of the relative error. bfloat16 has 8 bits, and the float32 kernel multiplies in three TF32 parts.
_BOUNDS = {torch.bfloat16: 1e-2, torch.float32: 1e-4}
_HEAD_SIZES = (128, 20, 320)  # The usual one, one that needs padding, and one too large for FlashAttention.


def measure(folder: Path, *, tiny: bool) -> dict[str, Any]:
    avoid_cudnn_attention()  # As a rank does.
    lengths = [9, 14, 1, 6, 11, 2] if tiny else [150, 700, 1, 333, 1100, 65]
    plain = AttentionSegments.of(lengths, None, torch.device("cuda"))
    shared = AttentionSegments.of(lengths, [None, 0, 0, 0, None, 4], torch.device("cuda"))
    # Each sample has images with two tokens of text before each, so a long sample has several.
    image_mask = torch.cat([torch.arange(length) % (lengths[0] + 1) > 1 for length in lengths])
    layouts = {"shared": shared, "plain": plain, "sinks": shared}
    layouts["images"] = replace(plain, images=ImageSpans.of(image_mask, lengths))
    errors = {}
    failures = []
    for dtype, head_size, window, layout in product(_BOUNDS, _HEAD_SIZES, (None, lengths[0] + 3), layouts):
        case = f"{dtype} head={head_size} window={window} {layout}"
        errors[case] = _worst_error(layouts[layout], dtype, head_size, window, has_sinks=layout == "sinks")
        if not errors[case] < _BOUNDS[dtype]:
            failures.append(case)
    if failures:
        raise CheckFailedError([f"attention is wrong for {case}" for case in failures], errors)
    return errors


def _worst_error(
    segments: AttentionSegments, dtype: torch.dtype, head_size: int, window: int | None, *, has_sinks: bool
) -> float:
    """The largest relative error among the output and the gradients."""
    torch.manual_seed(0)
    shapes = ((1, heads, sum(segments.lengths), head_size) for heads in (6, 2, 2, 6))
    *inputs, grad_output = (torch.randn(shape).to("cuda", dtype) for shape in shapes)
    query, key, value = (tensor.requires_grad_() for tensor in inputs)
    sinks = torch.linspace(-1, 4, 6) if has_sinks else torch.full((6,), -torch.inf)
    sinks = sinks.to("cuda", dtype).requires_grad_()
    score_options = None
    if has_sinks:
        inputs.append(sinks)
        score_options = ScoreOptions(sinks=sinks)
    output = attend(query, key, value, segments, window=window, score_options=score_options)

    scores = query.double() @ key.double().repeat_interleave(3, 1).mT * head_size**-0.5
    scores = scores.masked_fill(~_mask(segments, window).cuda(), -torch.inf)
    sink_scores = sinks.double()[:, None, None].expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores, sink_scores], -1).softmax(-1)[..., :-1]
    exact = weights @ value.double().repeat_interleave(3, 1)
    actual = [output, *torch.autograd.grad(output, inputs, grad_output)]
    expected = [exact, *torch.autograd.grad(exact, inputs, grad_output.double())]
    errors = [(one - other).norm() / other.norm() for one, other in zip(actual, expected, strict=True)]
    return torch.stack([error.double() for error in errors]).max().item()


def _mask(segments: AttentionSegments, window: int | None) -> Tensor:
    lengths = torch.tensor(segments.lengths)
    pairs = zip(segments.lengths, segments.prefixes, strict=True)
    segment = torch.arange(len(lengths)).repeat_interleave(lengths)
    prefix = torch.tensor([-1 if index is None else index for index in segments.prefixes])[segment]
    position = torch.cat([torch.arange(count) + (0 if index is None else lengths[index]) for count, index in pairs])
    age = position[:, None] - position
    related = (segment[:, None] == segment) | (prefix[:, None] == segment)
    is_visible = age >= 0
    for _, start, end in segments.images.spans if segments.images else ():
        is_visible[start:end, start:end] = True
    return related & is_visible & (age < (window or len(position)))
