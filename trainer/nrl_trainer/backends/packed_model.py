"""A transformers model that gives the log-probs of replies packed into one sequence, with no padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoModelForCausalLM

from nrl_trainer.samples import Sample

_ATTENTION = "nrl_packed"
_LOGITS_AT_ONCE = 2**25


def _attend_within_samples(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    sample_lengths: list[int],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    outputs = []
    for q, k, v in zip(*(part.split(sample_lengths, dim=2) for part in (query, key, value)), strict=True):
        band = None
        if sliding_window and q.shape[2] > sliding_window:
            band = q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(1 - sliding_window)
        outputs.append(
            scaled_dot_product_attention(q, k, v, band, is_causal=band is None, scale=scaling, enable_gqa=True)
        )
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


AttentionInterface.register(_ATTENTION, _attend_within_samples)


class PackedModel(nn.Module):
    def __init__(self, path: str, temperature: float) -> None:
        super().__init__()
        # Stays in eval mode: with dropout, this would not be the policy that sampled.
        self.lm: Any = AutoModelForCausalLM.from_pretrained(path, dtype="auto", attn_implementation=_ATTENTION).eval()
        self._temperature = temperature

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.lm.modules() if type(module).__name__ in self.lm._no_split_modules]

    def forward(self, samples: Sequence[Sample]) -> Tensor:
        """The log-prob of every reply token, in order."""
        inputs: list[int] = []
        positions: list[int] = []
        predicting: list[int] = []
        for sample in samples:
            predicting += range(len(inputs) + len(sample.prompt) - 1, len(inputs) + len(sample) - 1)
            inputs += sample.prompt + sample.reply.tokens[:-1]
            positions += range(len(sample) - 1)
        device = self.lm.device
        hidden = self.lm.base_model(
            input_ids=torch.tensor([inputs], device=device),
            position_ids=torch.tensor([positions], device=device),
            sample_lengths=[len(sample) - 1 for sample in samples],
            use_cache=False,
        ).last_hidden_state[0, predicting]
        targets = torch.tensor([token for sample in samples for token in sample.reply.tokens], device=device)

        # The logits outweigh all other activations, so they exist a slice at a time and are made again for backward.
        rows = max(1, _LOGITS_AT_ONCE // self.lm.config.vocab_size)
        slices = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat([checkpoint(self._logprobs, *pair, use_reentrant=False) for pair in slices])

    def _logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        config = self.lm.config
        logits: Tensor = self.lm.get_output_embeddings()(hidden).float()
        # What some families do between the head and the softmax.
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return -nn.functional.cross_entropy(logits * (scale / self._temperature), targets, reduction="none")
