"""Attention with a soft cap or sinks, against the formula for one query at a time."""

import pytest
import torch

from nrl_trainer.backends import blockwise_attention
from nrl_trainer.backends.blockwise_attention import ScoreOptions

HEADS = 4
NUM_KEYS = 11


def one_query_at_a_time(query, key, value, window, soft_cap, sinks):
    key, value = (tensor[0].repeat_interleave(2, dim=0) for tensor in (key, value))
    outputs = []
    for position, row in enumerate(query[0].unbind(1), start=NUM_KEYS - query.shape[2]):
        visible = slice(max(0, position + 1 - (window or NUM_KEYS)), position + 1)
        scores = torch.einsum("hd,hkd->hk", row, key[:, visible]) / row.shape[1] ** 0.5
        weights = (soft_cap * (scores / soft_cap).tanh()).exp()
        total = weights.sum(1) + sinks.exp()
        outputs.append(torch.einsum("hk,hkd->hd", weights / total[:, None], value[:, visible]))
    return torch.stack(outputs, dim=1)[None]


@pytest.mark.parametrize("window", [None, 1, 4])
@pytest.mark.parametrize("num_queries", [NUM_KEYS, 7])
def test_blocks_give_the_formulas_outputs_and_gradients(monkeypatch, num_queries, window):
    monkeypatch.setattr(blockwise_attention, "_SCORES_AT_ONCE", 3 * HEADS * NUM_KEYS)
    torch.manual_seed(0)
    shapes = [(1, HEADS, num_queries, 8), (1, 2, NUM_KEYS, 8), (1, 2, NUM_KEYS, 6), (HEADS,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    query, key, value, sinks = inputs
    output = blockwise_attention.blockwise_attention(query, key, value, None, window, options=ScoreOptions(2, sinks))
    expected = one_query_at_a_time(query, key, value, window, 2, sinks)
    torch.testing.assert_close(output, expected)
    direction = torch.randn_like(output)
    gradients = torch.autograd.grad(output, inputs, direction)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, direction))
