"""Device memory is host memory, so a CUDA tensor and a CPU tensor can be two names for the same bytes."""

import torch

from tests.simulated_gpu.runtime import runtime

CPU = torch.device("cpu")

_allocate = torch.library.get_kernel("aten::empty_strided", "CUDA")
_CUDA_KEYS = torch.DispatchKeySet(torch.DispatchKey.CUDA)


def host_view(tensor):
    """A CPU tensor over a CUDA tensor's memory, which it keeps alive."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    shape = tensor.shape
    strides = tensor.stride()
    offset = tensor.storage_offset()
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (last + 1) * tensor.element_size() > storage.nbytes():
        raise RuntimeError(
            f"CUDA error: an illegal memory access: a tensor of shape {tuple(shape)} was used while its storage has "
            f"{storage.nbytes()} bytes. It has been freed or offloaded."
        )
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias.owner = storage
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(alias, offset, shape, strides)


def device_copy(tensor, device):
    """A CUDA tensor with a CPU tensor's contents and order of dimensions. No copy is counted."""
    strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
    copy = _allocate.call_boxed(_CUDA_KEYS, tensor.shape, strides, dtype=tensor.dtype, device=device)
    host_view(copy).copy_(tensor)
    return copy


def is_pinned(tensor):
    return runtime.is_pinned(tensor.data_ptr())
