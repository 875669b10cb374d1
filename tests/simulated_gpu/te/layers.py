"""Stand-ins for Transformer Engine's products, norms, rotary embedding, router and optimizer."""

import torch

from tests.simulated_gpu import kernels
from tests.simulated_gpu.kernels import require
from tests.simulated_gpu.te.extension import DTYPES, compiled


def _require_contiguous(*tensors):
    """The real kernels are given only an address and a shape, and would compute with the wrong numbers."""
    require(all(tensor.is_contiguous() for tensor in tensors), "Transformer Engine needs contiguous tensors")


def _product(a, transpose_a, b, transpose_b):
    """The product in float32. cuBLAS is column-major, so in torch's terms this is b times a."""
    require(a.dtype == b.dtype, f"cuBLAS has no product of {a.dtype} and {b.dtype}")
    right = a.flatten(0, -2).float()
    left = b.flatten(0, -2).float()
    result = (left.T if transpose_b else left) @ (right.T if transpose_a else right)
    return result if transpose_b else result.unflatten(0, b.shape[:-1])


def _store(out, result, accumulate):
    _require_contiguous(out)
    result = result.view(out.shape)
    return out.copy_(out + result if accumulate else result)


@compiled
def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, out_dtype, bias, bias_dtype, gelu, *rest, **options):
    _gelu_input, is_backward, _workspace, _workspace_size, accumulate, _split_accumulator = rest
    require(not (quantizer or gelu or options["comm_overlap"]), "no stand-in for FP8, GELU or overlap in a product")
    require(options["beta"] in (None, float(accumulate)), "no stand-in for beta in a product")
    result = options["alpha"] * _product(a, transpose_a, b, transpose_b)
    dtype = a.dtype if out_dtype is None else DTYPES[out_dtype]
    bias_grad = None
    if bias is not None and is_backward:
        bias_grad = b.flatten(0, -2).float().sum(0).to(dtype if out is None else out.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        return [result.to(dtype), bias_grad, None, None]
    require(out_dtype is None or out.dtype == dtype, "GEMM output has invalid dtype")
    return [_store(out, result, accumulate), bias_grad, None, None]


@compiled
def te_general_grouped_gemm(a, transpose_a, b, transpose_b, outs, out_dtype, splits, biases, bias_dtype, *rest):
    single_output, _gelu_inputs, is_backward, _workspaces, _workspace_size, accumulate, _split_accumulator, _sms = rest
    results = [_product(right, transpose_a, left, transpose_b) for right, left in zip(a, b, strict=True)]
    for result, left, bias in zip(results, b, biases, strict=True):
        if bias.numel() and is_backward:  # It takes the bias's gradient.
            bias.copy_(left.flatten(0, -2).float().sum(0))
        elif bias.numel():
            result += bias
    for out, result in zip(outs, [torch.cat(results)] if single_output else results, strict=True):
        _store(out, result, accumulate)
    return biases


@compiled
def rmsnorm_fwd(values, weight, eps, out, quantizer, out_dtype, sm_margin, zero_centered):
    require(out is None and not quantizer, "no stand-in for these options of a norm")
    normalized, inverse_rms = kernels.rms_norm(values.float(), weight.shape, weight.float() + zero_centered, eps)
    return [normalized.to(DTYPES[out_dtype]).contiguous(), None, inverse_rms.flatten()]


@compiled
def rmsnorm_bwd(grad, values, inverse_rms, weight, sm_margin, zero_centered):
    inverse_rms = inverse_rms.view(*values.shape[:-1], 1)
    grad = grad.reshape(values.shape)
    weight = weight + 1 if zero_centered else weight
    return list(kernels.rms_norm_backward(grad, values, weight.shape, inverse_rms, weight, (True, True)))


def _rotate(values, angles, start_positions, layout, interleaved, cu_seqlens, cp_size, cp_rank):
    require(angles.dtype == torch.float32, "Dtype of the freqs tensor must be float")
    require(angles.shape[1:3] == (1, 1), "expected the second and third dims of the freqs tensor equal 1")
    require(start_positions is None and not interleaved, "no stand-in for these options of the rotary embedding")
    require(layout.name in ("NVTE_THD", "NVTE_SBHD"), f"no stand-in for the rotary embedding of {layout.name}")
    _require_contiguous(angles)
    if layout.name == "NVTE_THD":
        lengths = (cu_seqlens // cp_size).diff().tolist()
        angles = angles[:, 0]
    else:
        lengths = [len(values)]
    angles = angles[torch.cat([_positions(length, cp_size, cp_rank) for length in lengths])]
    turned, kept = values.float().tensor_split([angles.shape[-1]], -1)
    first, second = turned.chunk(2, -1)
    turned = turned * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    return torch.cat([turned, kept], -1).to(values.dtype).contiguous()


def _positions(length, cp_size, cp_rank):
    """Under context parallelism a rank has one chunk from each end of a sequence."""
    if cp_size == 1:
        return torch.arange(length)
    chunks = torch.arange(length * cp_size).view(2 * cp_size, -1)
    return chunks[[cp_rank, -1 - cp_rank]].flatten()


@compiled
def fused_rope_forward(values, angles, *options):
    return _rotate(values, angles, *options)


@compiled
def fused_rope_backward(grad, angles, *options):
    require(torch.equal(*angles.chunk(2, -1)), "no stand-in for a rotary embedding whose halves turn differently")
    return _rotate(grad, -angles, *options)


@compiled
def fused_topk_with_score_function_fwd(logits, top_k, pre_softmax, groups, group_top_k, scale, score, bias, *rest):
    """The probabilities of the chosen experts, which those are, and the softmax that the backward pass needs."""
    map_format, indices = rest
    require(score == "softmax" and bias is None and not groups, "no stand-in for this kind of router")
    require(map_format == 0 and indices is None, "no stand-in for this form of routing map")
    _require_contiguous(logits)
    chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, logits.topk(top_k).indices, True)
    softmax = (logits if pre_softmax else logits.masked_fill(~chosen, -torch.inf)).float().softmax(-1)
    return (softmax * chosen * (scale or 1)).to(logits.dtype), chosen, softmax


@compiled
def fused_topk_with_score_function_bwd(chosen, softmax, grad, logits_grad, top_k, pre_softmax, scale, *_rest):
    grad = grad * chosen * (scale or 1)
    logits_grad.copy_(softmax * (grad - (grad * softmax).sum(-1, keepdim=True)))


@compiled
def multi_tensor_adam(chunk_size, skip, tensors, lr, beta1, beta2, eps, step, decoupled, corrects_bias, weight_decay):
    require(len(tensors) == 4 and decoupled and corrects_bias, "no stand-in for this kind of Adam")
    for grad, parameter, mean, square in zip(*tensors, strict=True):
        _require_contiguous(grad, parameter, mean, square)
        mean.lerp_(grad.float(), 1 - beta1)
        square.lerp_(grad.float().square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        parameter.sub_(lr * (update + weight_decay * parameter))


@compiled
def multi_tensor_l2norm(chunk_size, skip, tensors, per_tensor=False):
    norms = torch.stack([tensor.float().norm() for tensor in tensors[0]])
    return norms.norm().view(1), norms if per_tensor else norms[:0]


@compiled
def multi_tensor_scale(chunk_size, skip, tensors, scale):
    for source, target in zip(*tensors, strict=True):
        target.copy_(source.float() * scale)
