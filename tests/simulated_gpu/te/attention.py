"""Stand-ins for Transformer Engine's cuDNN attention on packed sequences, and for its context parallelism's helpers."""

from itertools import pairwise

import torch

from tests.simulated_gpu import counters
from tests.simulated_gpu.attention import Attention
from tests.simulated_gpu.kernels import require
from tests.simulated_gpu.te.extension import DTYPES, compiled, module


def _backend(request):
    backends = module.NVTE_Fused_Attn_Backend
    if DTYPES.get(request.qkv_dtype) not in (torch.float16, torch.bfloat16) or request.head_dim_qk % 8:
        return backends.NVTE_No_Backend, "cuDNN needs half precision, and a head size that is a multiple of 8"
    return backends.NVTE_F16_arbitrary_seqlen, ""


module.get_fused_attn_backend = _backend


def _spans(cu_seqlens, cu_seqlens_padded, longest):
    """Each sequence begins where the padded lengths say, and is as long as the others say."""
    require(cu_seqlens.dtype == torch.int32, "cu_seqlens must have dtype int32")
    lengths = cu_seqlens.diff().tolist()
    require(max(lengths) <= longest, "a sequence is longer than max_seqlen")
    starts = (cu_seqlens if cu_seqlens_padded is None else cu_seqlens_padded)[:-1].tolist()
    return [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]


def _attention(query_spans, key_spans, scale, dropout, layout, bias_type, mask_type, window):
    require(layout.name.startswith("NVTE_T"), f"no stand-in for cuDNN's attention on {layout.name}")
    require(bias_type.name == "NVTE_NO_BIAS" and not dropout, "no stand-in for a bias or dropout in cuDNN's attention")
    left, right = (None if size < 0 else size for size in window)
    right = 0 if "CAUSAL" in mask_type.name else right
    return Attention(query_spans, key_spans, scale, left, right, bottom_right="BOTTOM_RIGHT" in mask_type.name)


def _zero_padding(tensor, spans):
    """Zeroes the padding, as the C++ wrapper does for packed sequences."""
    result = torch.zeros(tensor.shape, dtype=tensor.dtype)
    for span in spans:
        result[span] = tensor[span]
    return result


@compiled
def fused_attn_fwd(
    max_q, max_k, is_training, scale, dropout, fast_zero_fill, layout, output_format, scale_format,
    bias_type, mask_type, softmax_type, window, bottom_right, cu_q, cu_k, query, key, value, dtype,
    cu_q_padded, cu_k_padded, *_rest,
):  # fmt: skip
    counters.count("attention", "cudnn")
    query_spans = _spans(cu_q, cu_q_padded, max_q)
    key_spans = _spans(cu_k, cu_k_padded, max_k)
    attention = _attention(query_spans, key_spans, scale, dropout, layout, bias_type, mask_type, window)
    output, logsumexp = attention.forward(query, key, value)
    rng_state = torch.zeros(2, dtype=torch.int64)
    return [_zero_padding(output, query_spans), logsumexp.T.contiguous()[..., None], rng_state]


@compiled
def fused_attn_bwd(
    max_q, max_k, scale, dropout, fast_zero_fill, layout, output_format, grad_format, grads_layout, scale_format,
    grad_scale_format, bias_type, mask_type, softmax_type, window, bottom_right, deterministic, cu_q, cu_k,
    query, key, value, output, grad, dtype, saved, cu_q_padded, cu_k_padded, *_rest,
):  # fmt: skip
    query_spans = _spans(cu_q, cu_q_padded, max_q)
    key_spans = _spans(cu_k, cu_k_padded, max_k)
    attention = _attention(query_spans, key_spans, scale, dropout, layout, bias_type, mask_type, window)
    grads = attention.backward(grad, query, key, value, output, saved[0][..., 0].T)
    return [*map(_zero_padding, grads, (query_spans, key_spans, key_spans)), None, None]


# Context parallelism. A rank holds two chunks of each sequence, and some steps of the ring use only one of them.
# A log-sum-exp is (heads, tokens) here.


def _half(cu_seqlens, which):
    """The indices of the first (0) or second (1) half of every sequence."""
    return torch.cat([torch.arange(start, end).view(2, -1)[which] for start, end in pairwise(cu_seqlens.tolist())])


def _token_dim(tensor):
    """Keys and values may be stacked."""
    return tensor.dim() - 3


@compiled
def thd_read_half_tensor(tensor, cu_seqlens, which):
    return tensor.index_select(_token_dim(tensor), _half(cu_seqlens, which))


@compiled
def thd_read_second_half_lse(logsumexp, cu_seqlens, is_packed, length):
    rows = _half(cu_seqlens, 1)
    return torch.nn.functional.pad(logsumexp[:, rows], (0, length - len(rows)))


@compiled
def thd_second_half_lse_correction(logsumexp, step_logsumexp, cu_seqlens, is_packed):
    rows = _half(cu_seqlens, 1)
    logsumexp[:, rows] = torch.logaddexp(logsumexp[:, rows], step_logsumexp[:, : len(rows)])


@compiled
def thd_out_correction(output, step_output, old_logsumexp, logsumexp, step_logsumexp, cu_seqlens, second_half, packed):
    rows = _half(cu_seqlens, 1) if second_half else torch.arange(cu_seqlens[-1])
    old_share = (old_logsumexp[:, rows] - logsumexp[:, rows]).exp().T[..., None]
    step_share = (step_logsumexp[:, : len(rows)] - logsumexp[:, rows]).exp().T[..., None]
    output[rows] = (output[rows] * old_share + step_output[: len(rows)] * step_share).to(output.dtype)


@compiled
def thd_grad_correction(grad, step_grad, cu_seqlens, *actions):
    """`actions` says what to do to each half. The step's gradient has only the halves that are added or copied."""
    dim = _token_dim(grad)
    step_has_both = all(action in ("add", "copy") for action in actions)
    for which, action in enumerate(actions):
        rows = _half(cu_seqlens, which)
        if action in ("zero", "copy"):
            grad.index_fill_(dim, rows, 0)
        if action in ("add", "copy"):
            step = step_grad.index_select(dim, rows) if step_has_both else step_grad.narrow(dim, 0, len(rows))
            grad.index_add_(dim, rows, step)
