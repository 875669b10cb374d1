"""A transformers model that gives the log-probs of replies packed into one sequence, with no padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoModelForCausalLM

from nrl_api.errors import UserError
from nrl_trainer.samples import Reply, Sample

_ATTENTION = "nrl_packed"
_LOGITS_AT_ONCE = 2**25


def _configured_window(attention: Any) -> int | None:
    """For the families that put their window only into the mask, which we do without."""
    kinds = getattr(attention.config, "layer_types", None)
    slides = not kinds or kinds[attention.layer_idx] == "sliding_attention"
    return getattr(attention.config, "sliding_window", None) if slides else None


def _attend_within_samples(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    sample_lengths: list[int],
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    sliding_window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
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
        self._require_faithful()

    @torch.no_grad()
    def _require_faithful(self) -> None:
        """A sample packed behind another must get the log-probs that the model's own forward pass gives it alone."""
        first, second = (
            Sample([start], Reply(list(range(start + 1, start + 8)), [], False, 0), 0) for start in (3, 20)
        )
        tokens = torch.tensor([second.prompt + second.reply.tokens])
        refusal = f"spec.model.name: {self.lm.config.model_type} cannot be trained on packed samples"
        try:
            ours = self([first, second])[len(first.reply.tokens) :]
        except TypeError as error:
            raise UserError(f"{refusal}: {error}") from error
        logits = self.lm(tokens, sample_lengths=[len(second)], use_cache=False).logits[0, :-1].float()
        theirs = -nn.functional.cross_entropy(logits / self._temperature, tokens[0, 1:], reduction="none")
        gap = (ours - theirs).abs().mean().item() * self._temperature
        if gap > (1e-3 if self.lm.dtype == torch.float32 else 0.5):
            raise UserError(f"{refusal}: their log-probs differ from the model's own by {gap:.2g}")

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
