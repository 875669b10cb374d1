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

_LOW_BITS_RANGE = 2**16  # bfloat16 is the upper half of float32's bits.


def stochastically_rounded(shard: Shard) -> Shard:
    """The same shard, with values that are rounded as they are read.

    Each element has the same random threshold in every call, so a weight changes only if its sum does.
    """
    return replace(shard, compute=partial(_round, shard))


def _round(shard: Shard) -> Tensor:
    bits = shard.values().float().view(torch.int32)
    generator = torch.Generator(bits.device).manual_seed(derive_seed("rounding", shard.name, shard.offsets))
    dithered = torch.randint(_LOW_BITS_RANGE, bits.shape, generator=generator, dtype=torch.int32, device=bits.device)
    dithered += bits
    dithered &= -_LOW_BITS_RANGE
    return dithered.view(torch.float32).bfloat16()
