"""Turns what an engine has computed for a request with `scoring` into its result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nrl_trainer import arrays
from nrl_trainer.samples import Completion, Request, Scoring, TokenScores

_ROWS_AT_ONCE = 1024  # Of logits in float32.


def from_logits(logits: Tensor, request: Request) -> Completion:
    """Takes the logits after each token of the prompt, as [token, vocabulary]."""
    assert request.scoring, "the request is one to score"
    top_k = request.scoring.top_k
    tokens = torch.tensor(list(request.prompt), device=logits.device)
    token_rows = []
    logprob_rows = []
    for positions in torch.tensor(list(request.scoring.positions), device=logits.device).split(_ROWS_AT_ONCE):
        all_logprobs = logits[positions - 1].float().log_softmax(-1)
        reported = torch.cat([tokens[positions, None], all_logprobs.topk(top_k).indices], 1)
        token_rows.append(reported)
        logprob_rows.append(all_logprobs.gather(1, reported))
    return _result(torch.cat(token_rows).cpu().numpy(), torch.cat(logprob_rows).cpu().numpy())


def from_prompt_logprobs(flat_tokens: Sequence[int], flat_logprobs: Sequence[float], scoring: Scoring) -> Completion:
    """Takes vLLM's lists, which have the given token and then the likeliest ones for each position but the first."""
    rows = np.array(scoring.positions) - 1
    shape = (-1, 1 + scoring.top_k)
    return _result(np.array(flat_tokens).reshape(shape)[rows], np.array(flat_logprobs).reshape(shape)[rows])


def _result(tokens: Any, logprobs: Any) -> Completion:
    """Takes NumPy arrays of [position, 1 + top_k], whose first column is the given token's."""
    scores = TokenScores(
        arrays.floats(logprobs[:, 0]),
        top_k=tokens.shape[1] - 1,
        top_tokens=tokens[:, 1:].astype(np.int32).tobytes(),
        top_logprobs=logprobs[:, 1:].astype(np.float32).tobytes(),
    )
    return Completion([], [], scores=scores)
