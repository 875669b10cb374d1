"""Stand-ins for the CUDA kernels that torch's CPU kernels cannot replace. Each takes and returns CPU tensors.

To add one, write a function with the operator's signature and decorate it with the operator's name.
"""

import torch

from tests.simulated_gpu import counters

aten = torch.ops.aten
KERNELS = {}


def kernel(*names):
    def register(function):
        KERNELS.update({f"aten::{name}": function for name in names})
        return function

    return register


def require(condition, message):
    """Enforces a limit of the real kernel."""
    if not condition:
        raise RuntimeError(message)


# torch's general implementations of these suit the CPU.
for _name in ("_chunk_cat", "_chunk_cat.out", "split_with_sizes_copy.out", "convolution", "convolution_backward"):
    KERNELS[f"aten::{_name}"] = None


@kernel("mm.dtype", "mm.dtype_out", "bmm.dtype", "bmm.dtype_out")
def product(left, right, out_dtype, *, out=None):
    require(left.dtype == right.dtype, "input dtypes must be the same")
    require(out_dtype in (left.dtype, torch.float32), "out_dtype must be the same as input dtype or fp32")
    require(out is None or out.dtype == out_dtype, "out_dtype must be the same as the dtype of the out tensor")
    result = (left.float() @ right.float()).to(out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


@kernel("addmm.dtype", "addmm.dtype_out", "baddbmm.dtype", "baddbmm.dtype_out")
def add_product(base, left, right, out_dtype, *, beta=1, alpha=1, out=None):
    require(base.dtype in (out_dtype, left.dtype), "self dtype must match either out_dtype or mat1 dtype")
    require(out is None or out.dtype == out_dtype, "out_dtype must be the same as the dtype of the out tensor")
    result = alpha * product(left, right, torch.float32)
    if beta:
        result += beta * base.float()
    return result.to(out_dtype) if out is None else out.resize_(result.shape).copy_(result)


@kernel("_grouped_mm")
def grouped_product(left, right, offs=None, bias=None, out_dtype=None):
    if left.dtype != torch.bfloat16:
        counters.host_waits("_grouped_mm outside bfloat16")  # torch then loops over the groups on the host.
    result = aten._grouped_mm(left, right, offs, bias, out_dtype)
    if left.dim() == 2 and right.dim() == 3:
        result[offs[-1] :] = torch.nan  # No group writes these rows.
    return result


@kernel("_softmax")
def softmax(values, dim, half_to_float):
    return aten._softmax(values.float() if half_to_float else values, dim, False)


@kernel("_log_softmax")
def log_softmax(values, dim, half_to_float):
    return aten._log_softmax(values.float() if half_to_float else values, dim, False)


@kernel("_softmax_backward_data")
def softmax_backward(grad, output, dim, input_dtype):
    return aten._softmax_backward_data(grad, output, dim, grad.dtype).to(input_dtype)


@kernel("_log_softmax_backward_data")
def log_softmax_backward(grad, output, dim, input_dtype):
    return aten._log_softmax_backward_data(grad, output, dim, grad.dtype).to(input_dtype)


@kernel("histc")
def histogram(values, bins=100, low=0, high=0):
    """A histogram that takes integers too, as a GPU's does."""
    return torch.histc(values.double(), bins, low, high).to(values.dtype)


@kernel("_fused_rms_norm")
def rms_norm(values, shape, weight, eps):
    dims = tuple(range(-len(shape), 0))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    require(weight is None or weight.dtype == values.dtype, "expected the weight to have the input's scalar type")
    inverse_rms = (values.float().square().mean(dims, keepdim=True) + eps).rsqrt()
    normalized = values * inverse_rms
    return (normalized if weight is None else normalized * weight).to(values.dtype), inverse_rms


@kernel("_fused_rms_norm_backward")
def rms_norm_backward(grad, values, shape, inverse_rms, weight, output_mask):
    dims = tuple(range(-len(shape), 0))
    normalized = values * inverse_rms
    scaled = grad.float() if weight is None else grad.float() * weight
    values_grad = inverse_rms * (scaled - normalized * (scaled * normalized).mean(dims, keepdim=True))
    weight_grad = (grad * normalized).reshape(-1, *shape).sum(0).to(weight.dtype) if output_mask[1] else None
    return values_grad.to(values.dtype) if output_mask[0] else None, weight_grad
