"""Stochastic rounding to bfloat16.

A base weight is a bfloat16 number already. Rounded to the nearest, its sum with a small change is that same number
again, so the change is lost. Rounded up with a chance in proportion to the remainder, the sum is right on average.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nrl_trainer.samples import derive_seed
from nrl_trainer.weights.shards import Shard

_DROPPED = 2**16  # bfloat16 is the upper half of float32's bits.


def stochastically_rounded(piece: Shard) -> Shard:
    """Each element has the same random threshold in every call, so a weight changes only if its sum does."""
    return replace(piece, compute=partial(_round, piece))


def _round(piece: Shard) -> Tensor:
    bits = piece.values().float().view(torch.int32)
    generator = torch.Generator(bits.device).manual_seed(derive_seed("rounding", piece.name, piece.offsets))
    dithered = torch.randint(_DROPPED, bits.shape, generator=generator, dtype=torch.int32, device=bits.device)
    dithered += bits
    dithered &= -_DROPPED
    return dithered.view(torch.float32).bfloat16()
