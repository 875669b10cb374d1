"""Which of torch's CUDA kernels make the host wait for the device. Copies are in dispatcher.py."""

import torch

from tests.simulated_gpu import counters

# The host needs their result, or its size.
_ALWAYS = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}


def note(name, args, kwargs):
    if name in _ALWAYS:
        counters.host_waits("item" if name == "_local_scalar_dense" else name)
    elif name == "repeat_interleave" and kwargs.get("output_size") is None:
        counters.host_waits("repeat_interleave without output_size")
    elif name == "histc" and not any(args[2:4]):
        counters.host_waits("histc without bounds")
    elif name == "index" or (name == "_index_put_impl_" and not _is_masked_fill(*args)):
        for index in args[1]:
            _note_index(index)


def _note_index(index):
    if index is None:
        return
    if not index.is_cuda:
        counters.count("to_device", "pageable", index.nbytes)
        counters.host_waits("index from the host")
    elif index.dtype == torch.bool:
        counters.host_waits("boolean index")


def _is_masked_fill(tensor, indices, values, accumulate=False, unsafe=False):
    """torch turns `tensor[mask] = scalar` into masked_fill_."""
    index_tensors = [index for index in indices if index is not None]
    one_mask = len(index_tensors) == 1 and index_tensors[0].dtype == torch.bool and index_tensors[0].is_cuda
    return one_mask and values.is_cpu and values.numel() == 1 and not accumulate
