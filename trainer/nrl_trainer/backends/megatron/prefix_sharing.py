"""Whether a micro-batch shares its prompts, which Transformer Engine's faster attention cannot do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.models.flops import ModelFlops
from nrl_trainer.samples import Sample

# An estimate, not measured: FlashAttention-2's time for a FLOP on an H100, over that of cuDNN or a linear layer.
_ATTENTION_SLOWDOWN = 2


class PrefixSharingPolicy:
    def __init__(self, source: Any, config: BackendConfig, *, alternative: bool) -> None:
        """`source` is the transformers config. `alternative` says whether there is a faster attention."""
        self._allowed = config.shares_prompts
        self._budget = config.training.max_tokens_per_device
        self._flops = ModelFlops.of(source) if alternative and self._allowed else None

    def pays(self, micro_batch: Sequence[Sample]) -> bool:
        if not self._flops:
            return self._allowed
        if len(micro_batch) > 1 and sum(map(len, micro_batch)) > self._budget:
            return True  # It was packed for sharing, and might not fit in memory without.
        shared = self._flops.forward(micro_batch, shares_prompts=True)
        attention = shared - replace(self._flops, attention_width=0).forward(micro_batch, shares_prompts=True)
        with_sharing = shared + (_ATTENTION_SLOWDOWN - 1) * attention
        return with_sharing < self._flops.forward(micro_batch, shares_prompts=False)
