"""Replaces torch's CUDA kernels in its dispatcher, which holds for every thread.

All above the kernels stays torch's own: autograd, the allocator, composite operators and the choice of attention
kernel. An operator runs its entry in `kernels.KERNELS` if it has one, and its CPU kernel if not.
"""

import warnings
from functools import cache
from numbers import Number

import torch

from tests.simulated_gpu import attention, counters, kernels, waits  # noqa: F401 (attention adds to the kernels)
from tests.simulated_gpu.launch import launch
from tests.simulated_gpu.memory import host_view, is_pinned
from tests.simulated_gpu.runtime import runtime

# These launch nothing themselves: they make views, manage memory, or choose and call another operator.
_NATIVE = {
    *("as_strided", "view", "view_as_real", "view_as_complex", "_reshape_alias", "unfold", "_nested_view_from_buffer"),
    *("empty", "empty_strided", "set_", "is_set_to", "resize_", "record_stream", "_fused_sdp_choice"),
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"),
}
# These take indices from the host.
_INDEXING = {"index", "_index_put_impl_"}


def install():
    stand_ins = kernels.KERNELS
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *stand_ins}
    for name in names:
        namespace, _, overload = name.partition("::")
        if namespace == "aten" and overload.partition(".")[0] not in _NATIVE:
            replace_kernel(name, _kernel(name, stand_ins.get(name)))
    replace_kernel("aten::copy_", _copy)
    replace_kernel("aten::_foreach_copy_", _foreach_copy)
    for name in ("aten::empty.memory_format", "aten::empty_strided"):
        replace_kernel(name, _poisoning(torch.library.get_kernel(name, "CUDA")))


def replace_kernel(name, function):
    """Makes a function of CUDA tensors the CUDA kernel of the operator `namespace::name.overload`."""
    with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
        _libraries(name.partition("::")[0]).m.impl(name, torch.DispatchKey.CUDA, function, False)


def stand_in(name):
    """Decorates a function of CPU tensors, to be the CUDA kernel of another library's operator."""

    def register(function):
        replace_kernel(name, _kernel(name, function))
        return function

    return register


@cache
def _libraries(namespace):
    return torch.library.Library(namespace, "IMPL")


@cache
def operator(name):
    namespace, _, name = name.partition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _kernel(name, function):
    short_name = name.partition("::")[2].partition(".")[0]

    def kernel(*args, **kwargs):
        waits.note(short_name, args, kwargs)
        run = function or _cpu_operator(name, args)
        if _is_random(name):
            run = _seeded(run, kwargs.pop("generator", None))
        if short_name in _INDEXING and not args[0].is_cuda:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        return launch(short_name, run, args, kwargs, mixes_devices=short_name in _INDEXING)

    return kernel


def _cpu_operator(name, args):
    """A number that torch had wrapped as a tensor arrives here as a number, which most overloads refuse."""
    overload = operator(name)
    has_number = any(isinstance(args[index], Number) for index in _strict_tensor_positions(name) if index < len(args))
    return overload.overloadpacket if has_number else overload


@cache
def _strict_tensor_positions(name):
    overload = operator(name)
    if torch._C._should_allow_numbers_as_tensors(overload.overloadpacket.__name__):
        return []
    return [index for index, argument in enumerate(overload._schema.arguments) if str(argument.type) == "Tensor"]


@cache
def _is_random(name):
    return torch.Tag.nondeterministic_seeded in operator(name).tags and "attention" not in name


def _seeded(function, generator):
    """Draws by the state of a CUDA generator, which it advances, and leaves the CPU's as it was."""
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    if generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
    seed = hash((generator.initial_seed(), generator.get_offset()))
    generator.set_offset(generator.get_offset() + 4)

    def run(*args, **kwargs):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return function(*args, **kwargs)

    return run


def _poisoning(allocate):
    """The allocator hands out memory again, and what that held before could pass for a result."""
    keys = torch.DispatchKeySet(torch.DispatchKey.CUDA)

    def kernel(*args, **kwargs):
        tensor = allocate.call_boxed(keys, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            runtime.poison(tensor.data_ptr(), tensor.untyped_storage().nbytes())
        return tensor

    return kernel


def _copy(target, source, non_blocking=False):
    if source.is_cuda and target.is_cuda:
        return launch("copy_", torch.Tensor.copy_, (target, source), {}, mixes_devices=True)
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowAutograd():
        if target.numel():
            _transfer(target, source, non_blocking)
    return target


def _foreach_copy(targets, sources, non_blocking=False):
    if all(tensor.is_cuda for tensor in (*targets, *sources)):
        launch("_foreach_copy_", torch._foreach_copy_, (targets, sources), {}, mixes_devices=True)
    else:
        for target, source in zip(targets, sources, strict=True):
            _copy(target, source, non_blocking)


def _transfer(target, source, non_blocking):
    """A copy between the host and the device."""
    on_host, direction = (source, "to_device") if target.is_cuda else (target, "to_host")
    # Where the host's layout does not fit, torch goes through a pageable temporary.
    direct = torch.ops.aten.is_non_overlapping_and_dense(on_host) and (non_blocking or source.dtype == target.dtype)
    memory = "pinned" if direct and is_pinned(on_host) else "pageable"
    size = target.numel() * on_host.element_size()
    counters.count(direction, memory, size)
    if source.is_cuda:
        runtime.note_copy_to_host(size)
    blocks = memory == "pageable" or not non_blocking
    if blocks:
        counters.host_waits(f"{'pageable' if non_blocking else 'blocking'} copy {direction}")
    if target.is_cuda:
        runtime.finish_copies()  # The source may be the target of an earlier copy on this stream.
        host_view(target).copy_(source)
    elif blocks:
        target.copy_(host_view(source))
    else:
        contents = torch.empty_like(target).copy_(host_view(source))
        runtime.queue_copy(target.data_ptr(), contents.data_ptr(), target.nbytes)
