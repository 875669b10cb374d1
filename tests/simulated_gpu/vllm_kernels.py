"""PyTorch versions of the compiled kernels that vLLM launches for a dense or a mixture-of-experts model.

Each takes host views of its operator's arguments, by the schema's names, and computes in float32 as the kernel does.
An option that a version does not implement is refused, since ignoring it would give wrong numbers in silence.
"""

import torch
from torch.nn.functional import silu


def _refuse(**options):
    if unsupported := [name for name, value in options.items() if isinstance(value, torch.Tensor) or value]:
        raise NotImplementedError(f"the simulated GPU's version of this vLLM kernel lacks {', '.join(unsupported)}")


def rms_norm(*, result, input, weight, epsilon):
    normed = torch.rms_norm(input.float(), input.shape[-1:], eps=epsilon).to(input.dtype)
    result.copy_(normed if weight is None else normed * weight)


def fused_add_rms_norm(*, input, residual, weight, epsilon):
    residual += input
    rms_norm(result=input, input=residual, weight=weight, epsilon=epsilon)


def silu_and_mul(*, result, input):
    gate, up = input.float().chunk(2, dim=-1)
    result.copy_(silu(gate) * up)


def rotary_embedding(*, positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset=0, inverse=False):
    _refuse(interleaved_pairs=not is_neox, rope_dim_offset=rope_dim_offset, inverse=inverse)
    cos, sin = cos_sin_cache[positions.flatten(), None].float().chunk(2, dim=-1)
    for states in (query,) if key is None else (query, key):
        rotated = states.view(positions.numel(), -1, head_size)[..., : cos_sin_cache.shape[1]]
        first, second = rotated.float().chunk(2, dim=-1)
        rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))


def reshape_and_cache_flash(*, key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale):
    """A cache is [block, offset in the block, head, dimension]. Padding has the slot -1."""
    _refuse(quantized_cache=kv_cache_dtype.startswith("fp8"))
    (tokens,) = torch.where(slot_mapping >= 0)
    slots = slot_mapping[tokens]
    block_size = key_cache.shape[1]
    key_cache[slots // block_size, slots % block_size] = key[tokens]
    value_cache[slots // block_size, slots % block_size] = value[tokens]


def attention_schedule(*, batch_size, **_):
    """How FlashAttention 3 spreads its work over a GPU's cores, which `paged_attention` has no use for."""
    return torch.zeros(batch_size + 1, dtype=torch.int32)


def paged_attention(*, q, k, v, out, cu_seqlens_q, seqused_k, page_table, softmax_scale, **options):
    """FlashAttention 3 over a paged cache. It reads no slot past a sequence's end, where the memory may be poisoned."""
    _refuse(**{name: options[name] for name in ("k_new", "q_v", "cu_seqlens_k", "softcap", "s_aux")})
    _refuse(bidirectional=not options["is_causal"])
    window = options["window_size_left"]
    block_size = k.shape[1]
    group_size = q.shape[1] // k.shape[2]
    log_sum_exp = torch.zeros(q.shape[1], q.shape[0])
    starts = cu_seqlens_q.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seqused_k.tolist(), page_table, strict=False):
        first_query = length - (end - start)
        # vLLM frees the blocks that have left the window.
        positions = torch.arange(max(first_query - window, 0) if window >= 0 else 0, length)
        slots = blocks[positions // block_size], positions % block_size
        keys = k[slots].float().repeat_interleave(group_size, dim=1)
        values = v[slots].float().repeat_interleave(group_size, dim=1)
        distance = torch.arange(first_query, length)[:, None] - positions
        hidden = (distance < 0) | (distance > (window if window >= 0 else length))
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float(), keys) * softmax_scale
        scores.masked_fill_(hidden, -torch.inf)
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values)
        log_sum_exp[:, start:end] = scores.logsumexp(dim=-1)
    return [out, log_sum_exp, torch.empty(0), torch.empty(0)]


def topk_softmax(*, topk_weights, topk_indices, token_expert_indices, gating_output, renormalize, bias, is_padding):
    """Of experts with equal scores, the kernel takes the first."""
    _refuse(bias=bias)
    ranked = gating_output.float().softmax(dim=-1).sort(dim=-1, descending=True, stable=True)
    tokens, top_k = topk_weights.shape
    weights = ranked.values[:, :top_k]
    topk_weights.copy_(weights / weights.sum(dim=-1, keepdim=True) if renormalize else weights)
    topk_indices.copy_(ranked.indices[:, :top_k])
    token_expert_indices.copy_(torch.arange(tokens * top_k).view(top_k, tokens).T)
    if is_padding is not None:
        topk_indices[is_padding[:tokens]] = -1


def moe_align_block_size(
    *, topk_ids, num_experts, block_size, sorted_token_ids, experts_ids, num_tokens_post_pad, **options
):
    """Sorts the routed tokens by expert, and pads each expert's to whole blocks with an index past the last token."""
    _refuse(**options)
    sorted_token_ids.fill_(topk_ids.numel())
    experts_ids.fill_(-1)
    block = 0
    for expert in range(num_experts):
        (tokens,) = torch.where(topk_ids.flatten() == expert)
        blocks = -(-len(tokens) // block_size)
        sorted_token_ids[block * block_size :][: len(tokens)] = tokens
        experts_ids[block : block + blocks] = expert
        block += blocks
    num_tokens_post_pad.fill_(block * block_size)


def moe_sum(*, input, output, topk_ids=None, expert_map=None):
    _refuse(expert_map=expert_map)
    if topk_ids is not None:
        input = input.masked_fill(topk_ids[..., None] < 0, 0)
    output.copy_(input.float().sum(dim=1))


def per_token_group_fp8_quant(*, input, output_q, output_s, group_size, eps, fp8_min, fp8_max, scale_ue8m0, **_layout):
    """The strides of `output_s` give its layout."""
    groups = input.float().unflatten(-1, (-1, group_size))
    scales = groups.abs().amax(dim=-1, keepdim=True).clamp(min=eps) / fp8_max
    if scale_ue8m0:
        scales = scales.log2().ceil().exp2()
    output_q.copy_((groups / scales).clamp(fp8_min, fp8_max).flatten(-2))
    output_s.copy_(scales[..., 0])


def silu_and_mul_per_block_quant(*, out, input, scales, group_size, scale_ub=None, is_scale_transposed=False):
    _refuse(scale_ub=scale_ub)
    gate, up = input.float().chunk(2, dim=-1)
    largest = torch.finfo(out.dtype).max
    settings = {"group_size": group_size, "eps": 1e-10, "fp8_min": -largest, "fp8_max": largest, "scale_ue8m0": False}
    per_token_group_fp8_quant(input=silu(gate) * up, output_q=out, output_s=scales, **settings)


def cutlass_scaled_mm(*, out, a, b, a_scales, b_scales, bias):
    """The block-wise form. `a` has a scale for each 128 inputs of a token, and `b` for each block of 128 by 128."""
    _refuse(bias=bias, other_scales=b_scales.shape != (b.shape[0] // 128, -(-b.shape[1] // 128)))
    a_factors = a_scales.repeat_interleave(128, dim=1)
    b_factors = b_scales.repeat_interleave(128, dim=0).repeat_interleave(128, dim=1)[:, : b.shape[1]]
    out.copy_((a.float() * a_factors) @ (b.float() * b_factors))


# By the extension module that defines the operators.
BY_LIBRARY = {
    "vllm._C_stable_libtorch": {
        "_C::rms_norm": rms_norm,
        "_C::fused_add_rms_norm": fused_add_rms_norm,
        "_C::silu_and_mul": silu_and_mul,
        "_C::rotary_embedding": rotary_embedding,
        "_C::per_token_group_fp8_quant": per_token_group_fp8_quant,
        "_C::silu_and_mul_per_block_quant": silu_and_mul_per_block_quant,
        "_C::cutlass_scaled_mm": cutlass_scaled_mm,
        "_C_cache_ops::reshape_and_cache_flash": reshape_and_cache_flash,
    },
    "vllm.vllm_flash_attn._vllm_fa3_C": {
        "_vllm_fa3_C::get_scheduler_metadata": attention_schedule,
        "_vllm_fa3_C::fwd": paged_attention,
    },
    "vllm._moe_C_stable_libtorch": {
        "_moe_C::topk_softmax": topk_softmax,
        "_moe_C::moe_align_block_size": moe_align_block_size,
        "_moe_C::moe_sum": moe_sum,
    },
}
