"""PyTorch versions of vLLM's C++ kernels for a CPU.

Their signatures are those of vLLM's calls. A cache is [block, head, offset in block, dimension].
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv1d, gelu, linear, scaled_dot_product_attention, silu

from nrl_api.errors import UserError

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}
_GPT_OSS_LIMIT = 7.0
_GPT_OSS_SLOPE = 1.702


def map_slots(
    _tokens: int,
    _max_tokens: int,
    query_starts: Tensor,
    positions: Tensor,
    block_table: Tensor,
    _stride: int,
    slots: Tensor,
    block_size: int,
    *_: object,
    **__: object,
) -> None:
    """Writes into `slots` where in the cache each new token goes."""
    count = int(query_starts[-1])
    owners = torch.bucketize(torch.arange(count), query_starts[1:], right=True)
    blocks = block_table[owners, positions[:count] // block_size]
    slots[:count] = blocks.long() * block_size + positions[:count] % block_size


def store(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: object, **__: object
) -> None:
    """Writes the new tokens' keys and values into their slots of the caches."""
    if key.shape[0] != slots.shape[0] or slots.min().item() < 0:  # Padding has the slot -1.
        (real,) = torch.where(slots >= 0)
        key = key[real]
        value = value[real]
        slots = slots[real]
    block = torch.floor_divide(slots, key_cache.shape[2])
    offset = torch.remainder(slots, key_cache.shape[2])
    key_cache[block, :, offset] = key
    value_cache[block, :, offset] = value


@dataclass(frozen=True)
class _RequestBatch:
    """The requests that have the same number of new tokens."""

    requests: Tensor
    tokens: Tensor  # [request, new token]: its row in the query.
    longest: int
    positions: Tensor  # [request, new token]: the position of each in its sequence.
    last_visible: Tensor  # The same shape: the position of the last token that each one sees.
    _biases: dict[tuple[int, int, int, int], Tensor] = field(default_factory=dict)
    _rows: dict[tuple[int, int, int], Tensor] = field(default_factory=dict)

    def rows(self, block_table: Tensor, kv_heads: int, block_size: int) -> Tensor:
        """The requests' rows in a cache that is viewed as [block × head, rest].

        To copy rows is much faster than to index by block and by head.
        """
        key = (block_table.data_ptr(), kv_heads, block_size)
        if key not in self._rows:
            blocks = block_table[self.requests, : (self.longest - 1) // block_size + 1].long()
            self._rows[key] = (blocks[:, None, :] * kv_heads + torch.arange(kv_heads)[:, None]).flatten()
        return self._rows[key]

    def bias(self, kv_heads: int, group: int, width: int, window: int, dtype: torch.dtype) -> Tensor:
        """The mask, as [request × head, head of the group × new token, cached token]. Layers share it."""
        key = (kv_heads, group, width, window)
        if key not in self._biases:
            bounds = torch.stack([self.positions + 1 - window, self.last_visible])
            first, last = bounds.repeat(1, 1, group).repeat_interleave(kv_heads, 1)[..., None]
            masked = (torch.arange(width) < first) | (torch.arange(width) > last)
            self._biases[key] = torch.zeros(masked.shape, dtype=dtype).masked_fill_(masked, -torch.inf)
        return self._biases[key]


def plan_attention(*, seq_lens: Tensor, query_start_loc: Tensor, **_: object) -> list[_RequestBatch]:
    """Groups the requests. vLLM calls this once for each forward pass, and hands the result to each `attend`."""
    new_tokens = query_start_loc.diff()
    batches = []
    for count in new_tokens[new_tokens > 0].unique().tolist():
        (requests,) = torch.where(new_tokens == count)
        lengths = seq_lens[requests].long()
        steps = torch.arange(count)
        tokens = query_start_loc[requests, None].long() + steps
        positions = lengths[:, None] - count + steps
        batches.append(_RequestBatch(requests, tokens, int(lengths.max()), positions, positions.clone()))
    return batches


def show_whole_images(batches: list[_RequestBatch], images: dict[int, list[tuple[int, int]]]) -> None:
    """Lets each image's tokens see its last one. `images` has the first and last position of each, by request."""
    for batch in batches:
        for request, positions, last_visible in zip(batch.requests, batch.positions, batch.last_visible, strict=True):
            for first, last in images.get(int(request), ()):
                last_visible[(first <= positions) & (positions <= last)] = last


def attend(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    block_table: Tensor,
    scale: float,
    scheduler_metadata: list[_RequestBatch],
    causal: bool,
    sliding_window: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    **_: object,
) -> None:
    """Computes paged attention into `output`. It and `query` are [token, head, dimension]."""
    if not causal or alibi_slopes is not None:
        raise UserError("spec.rollout.engine: vLLM cannot run this model's attention on a CPU; use transformers")
    _blocks, kv_heads, block_size, dimension = key_cache.shape
    group = query.shape[1] // kv_heads
    for batch in scheduler_metadata:
        requests, count = batch.tokens.shape
        rows = batch.rows(block_table, kv_heads, block_size)
        # Where all of them decode, a request's token is in its own row.
        tokens = (slice(None), None) if count == 1 and requests == query.shape[0] else batch.tokens
        keys, values = (
            cache.view(-1, block_size * dimension).index_select(0, rows).view(requests * kv_heads, -1, dimension)
            for cache in (key_cache, value_cache)
        )
        # The heads that share keys are stacked as rows of one query, so the keys need no copies.
        stacked = query[tokens].transpose(1, 2).reshape(requests * kv_heads, group * count, dimension)
        window = sliding_window if sliding_window > 0 else batch.longest
        bias = batch.bias(kv_heads, group, keys.shape[1], window, query.dtype)
        if softcap or s_aux is not None:
            scores = torch.bmm(stacked, keys.mT).float() * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            scores += bias
            if s_aux is not None:  # Each head's sink is one more key, whose value is zero.
                sinks = s_aux.float().view(kv_heads, group).repeat(requests, 1).repeat_interleave(count, 1)
                scores = torch.cat([scores, sinks[:, :, None]], dim=-1)
            mixed = torch.bmm(scores.softmax(-1)[..., : keys.shape[1]].to(values.dtype), values)
        elif count == 1:  # Too small for the fused kernel to pay.
            mixed = torch.bmm(torch.baddbmm(bias, stacked, keys.mT, alpha=scale).softmax(-1), values)
        else:
            mixed = scaled_dot_product_attention(stacked[None], keys[None], values[None], bias[None], scale=scale)
        output[tokens] = mixed.reshape(requests, kv_heads * group, count, dimension).transpose(1, 2)


def attend_to_latents(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, lengths: Tensor
) -> None:
    """Decodes under MLA. The cache is [block, offset in block, dimension], and a key begins with its value."""
    used_blocks = block_table[:, : (int(lengths.max()) - 1) // cache.shape[1] + 1]
    is_unwritten = torch.arange(used_blocks.shape[1] * cache.shape[1]) >= lengths[:, None]
    latents = cache[used_blocks.long()].flatten(1, 2).masked_fill_(is_unwritten[:, :, None], 0)
    scores = (torch.bmm(query, latents.mT) * scale).masked_fill_(is_unwritten[:, None], -torch.inf)
    output.copy_(torch.bmm(scores.softmax(-1), latents[..., : output.shape[-1]]))


def convolve_next_token(
    inputs: Tensor,
    cache: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    *_: object,
) -> Tensor:
    """Decodes in a causal convolution. `inputs` is [request, channel], and `cache` [slot, channel, earlier token]."""
    window = torch.cat([cache[slots].to(inputs.dtype), inputs[:, :, None]], dim=-1)
    cache[slots] = window[:, :, 1:].to(cache.dtype)
    convolved = conv1d(window, weight[:, None], bias, groups=len(weight))[:, :, 0]
    return silu(convolved) if activation else convolved


def sample(logits: Tensor, seeds: Tensor) -> Tensor:
    """Samples by inverting each row's distribution at one random number. The Gumbel trick draws one per token."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    draws = [torch.rand(1, dtype=torch.float64, generator=generator) for generator in generators]
    cumulative = logits.softmax(dim=-1).cumsum(dim=-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, torch.stack(draws) * cumulative[:, -1:], right=True)[:, 0]


def mix_experts(
    output: Tensor,
    hidden: Tensor,
    gate_and_up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    down_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    weighted_already: bool,
    activation: str,
    _instruction_set: str,
) -> None:
    """Sends each token through its chosen experts, and writes their weighted sum into `output`."""
    mixed = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, slots = torch.where(topk_ids == expert)
        projected = linear(hidden[tokens], gate_and_up[expert], None if bias is None else bias[expert])
        activated = _activate(projected, activation)
        expert_output = linear(activated, down[expert], None if down_bias is None else down_bias[expert])
        weights = 1 if weighted_already else topk_weights[tokens, slots, None].float()
        mixed.index_add_(0, tokens, expert_output.float() * weights)
    output.copy_(mixed)


def _activate(gate_and_up: Tensor, activation: str) -> Tensor:
    """Applies a gated activation, by vLLM's name for it."""
    if activation == "swigluoai":  # GPT-OSS interleaves the two, and clamps them.
        gate = gate_and_up[:, ::2].clamp(max=_GPT_OSS_LIMIT)
        up = gate_and_up[:, 1::2].clamp(-_GPT_OSS_LIMIT, _GPT_OSS_LIMIT)
        return gate * torch.sigmoid(_GPT_OSS_SLOPE * gate) * (up + 1)
    gate, up = gate_and_up.chunk(2, dim=-1)
    return _GATES[activation](gate) * up
