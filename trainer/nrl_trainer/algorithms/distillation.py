"""On-policy distillation (Agarwal et al., 2024): a teacher scores the tokens that the policy has sampled.

With q as the teacher's probability and p as the policy's, both at a temperature of 1, there are two forms:

    sampled   log q − log p of the sampled token is added to its advantage, which lowers KL(policy ‖ teacher)
    top-k     Σ q (log q − log p) over the teacher's k likeliest tokens is added to the loss
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nrl_trainer.samples import Completion, TokenScores


def top_k_loss(logprobs: Tensor, teacher_logprobs: Tensor) -> Tensor:
    """Returns the loss of each token, given both models' log-probs of the teacher's tokens as [token, k]."""
    probabilities = teacher_logprobs.exp()
    return (torch.xlogy(probabilities, probabilities) - probabilities * logprobs).sum(-1)


def top_tokens(completions: Sequence[Completion]) -> Tensor:
    """Returns the teacher's likeliest tokens, as [loss token, k]. A demonstration among them gets zeros."""
    top_k = max((completion.scores.top_k for completion in completions if completion.scores), default=0)
    rows = []
    for completion in completions:
        shape = (completion.num_loss_tokens, top_k)
        scores = completion.scores
        rows.append(np.frombuffer(scores.top_tokens, np.int32).reshape(shape) if scores else np.zeros(shape, np.int32))
    return torch.from_numpy(np.concatenate(rows)).long()


def top_logprobs(all_scores: Sequence[TokenScores]) -> Tensor:
    """Returns the teacher's log-probs of its likeliest tokens, as [loss token, k]."""
    flat = np.concatenate([np.frombuffer(scores.top_logprobs, np.float32) for scores in all_scores])
    return torch.from_numpy(flat).view(-1, all_scores[0].top_k)


def within_vocabulary(scores: TokenScores, vocab_size: int) -> TokenScores:
    """Gives no probability to the likeliest tokens that only the teacher has, such as its embedding's padding."""
    tokens = np.frombuffer(scores.top_tokens, np.int32)
    is_unknown = tokens >= vocab_size
    if not is_unknown.any():
        return scores
    logprobs = np.where(is_unknown, -np.inf, np.frombuffer(scores.top_logprobs, np.float32)).astype(np.float32)
    known_tokens = np.where(is_unknown, 0, tokens).astype(np.int32)
    return replace(scores, top_tokens=known_tokens.tobytes(), top_logprobs=logprobs.tobytes())
