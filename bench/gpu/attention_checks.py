"""The GPU's attention kernels, held against a masked softmax in float64 at lengths that span many of their tiles."""

from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.gpu.errors import CheckFailedError
from nrl_trainer.backends.attention import AttentionSegments, attend

# Of the relative error. bfloat16 has 8 bits, and the float32 kernel multiplies in three TF32 parts.
_BOUNDS = {torch.bfloat16: 1e-2, torch.float32: 1e-4}
_HEAD_SIZES = (128, 20, 320)  # The usual one, one that needs padding, and one too large for FlashAttention.


def measure(folder: Path, *, tiny: bool) -> dict[str, Any]:
    lengths = [9, 14, 1, 6, 11, 2] if tiny else [150, 700, 1, 333, 1100, 65]
    layouts: dict[str, list[int | None] | None] = {"shared": [None, 0, 0, 0, None, 4], "plain": None}
    errors = {}
    failures = []
    for dtype, head_size, window, layout in product(_BOUNDS, _HEAD_SIZES, (None, lengths[0] + 3), layouts):
        case = f"{dtype} head={head_size} window={window} {layout}"
        segments = AttentionSegments.of(lengths, layouts[layout], torch.device("cuda"))
        errors[case] = _worst_error(segments, dtype, head_size, window)
        if not errors[case] < _BOUNDS[dtype]:
            failures.append(case)
    if failures:
        raise CheckFailedError([f"attention is wrong for {case}" for case in failures], errors)
    return errors


def _worst_error(segments: AttentionSegments, dtype: torch.dtype, head_size: int, window: int | None) -> float:
    """The largest relative error among the output and the three gradients."""
    torch.manual_seed(0)
    shapes = ((1, heads, sum(segments.lengths), head_size) for heads in (6, 2, 2, 6))
    *inputs, grad_output = (torch.randn(shape).to("cuda", dtype) for shape in shapes)
    query, key, value = (tensor.requires_grad_() for tensor in inputs)
    output = attend(query, key, value, segments, window=window)

    scores = query.double() @ key.double().repeat_interleave(3, 1).mT * head_size**-0.5
    weights = scores.masked_fill(~_mask(segments, window).cuda(), -torch.inf).softmax(-1)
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
    return related & (age >= 0) & (age < (window or len(position)))
