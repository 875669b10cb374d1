"""Decides whether a micro-batch shares its prompts, which Transformer Engine's faster attention cannot do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.models.flops import ModelFlops
from nrl_trainer.samples import Sample

# An estimate, not measured: FlashAttention-2's time for a FLOP on an H100, over that of cuDNN or a linear layer.
_ATTENTION_SLOWDOWN = 2


class PrefixSharingPolicy:
    """Weighs the FLOPs that a shared prefix saves against the slower attention that it needs."""

    def __init__(self, hf_config: Any, config: BackendConfig, *, has_fused_attention: bool) -> None:
        self._allowed = config.shares_prompts
        self._budget = config.training.max_tokens_per_device
        self._flops = ModelFlops.of(hf_config) if has_fused_attention and self._allowed else None

    def should_share(self, micro_batch: Sequence[Sample]) -> bool:
        if not self._flops:
            return self._allowed  # There is nothing to weigh.
        if len(micro_batch) > 1 and sum(map(len, micro_batch)) > self._budget:
            return True  # It was packed for sharing, and might not fit in memory without.
        shared_flops = self._flops.forward(micro_batch, shares_prompts=True)
        linear_flops = replace(self._flops, attention_widths={}).forward(micro_batch, shares_prompts=True)
        attention_flops = shared_flops - linear_flops
        shared_cost = shared_flops + (_ATTENTION_SLOWDOWN - 1) * attention_flops
        return shared_cost < self._flops.forward(micro_batch, shares_prompts=False)
