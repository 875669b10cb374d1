"""Which tokens top-k and top-p keep, by vLLM's rule. The transformers engine and the trainer both use it."""

import torch
from torch import Tensor

from nrl_trainer.samples import SamplingFilter


def kept_counts(descending_logprobs: Tensor, top_ps: Tensor, top_ks: Tensor) -> Tensor:
    """Returns how many of each row's likeliest tokens are kept. The log-probs are [row, vocabulary], and sorted.

    Top-k keeps all that tie with the k-th token. Top-p then keeps a token if the likelier ones have less than p of
    what is left.
    """
    vocab_size = descending_logprobs.shape[1]
    top_ks = torch.where(top_ks > 0, top_ks.clamp(max=vocab_size), vocab_size)
    in_top_k = descending_logprobs >= descending_logprobs.gather(1, top_ks[:, None] - 1)
    probabilities = descending_logprobs.masked_fill(~in_top_k, -torch.inf).softmax(-1)
    likelier_mass = probabilities.cumsum(-1) - probabilities
    # With p = 1, rounding must not drop the last tokens.
    in_top_p = (likelier_mass < top_ps[:, None]) | (top_ps[:, None] == 1)
    return (in_top_k & in_top_p).sum(-1)


def filtered(logprobs: Tensor, sampling_filter: SamplingFilter) -> tuple[Tensor, Tensor]:
    """Returns the log-probs among the kept tokens, as [row, vocabulary], and how many each row keeps."""
    descending, order = logprobs.sort(dim=-1, descending=True, stable=True)
    top_ps = logprobs.new_full((len(logprobs),), sampling_filter.top_p)
    top_ks = order.new_full((len(logprobs),), sampling_filter.top_k)
    counts = kept_counts(descending, top_ps, top_ks)
    is_dropped = torch.arange(logprobs.shape[1], device=logprobs.device) >= counts[:, None]
    kept_logprobs = descending.masked_fill(is_dropped, -torch.inf).log_softmax(-1)
    return torch.empty_like(logprobs).scatter(1, order, kept_logprobs), counts
