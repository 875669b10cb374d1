"""The simulated GPU itself: it gives the CPU's numbers, refuses what a GPU refuses, and counts what it should."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from tests.simulated_gpu import environment
from tests.simulated_gpu.counters import counting, machine_bytes_to_host


def run_python(source, **variables):
    done = subprocess.run([sys.executable, "-c", source], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_any_thread_computes_and_differentiates():
    def gradient(device):
        values = torch.linspace(-1, 1, 12, device=device).view(3, 4).requires_grad_()
        (values @ values.T).softmax(-1)[:, 0].sum().backward()
        return values.grad

    with ThreadPoolExecutor(1) as thread:
        on_gpu = thread.submit(gradient, "cuda").result()
    assert on_gpu.is_cuda
    torch.testing.assert_close(on_gpu.cpu(), gradient("cpu"))


def test_a_number_can_be_an_operand():
    def results(device):
        values = torch.arange(1, 6, device=device)
        return [values % 3, 7 % values, values.fmod(3), values & 1, torch.xlogy(values, 2.0), values.bfloat16() * 0.1]

    torch.testing.assert_close(results("cuda"), results("cpu"), check_device=False)


def test_mixing_devices_raises():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def test_touching_freed_storage_raises():
    tensor = torch.ones(2, device="cuda")
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tensor.sum()


def test_fresh_memory_is_poisoned_even_when_the_allocator_reuses_it():
    torch.zeros(64, device="cuda")
    assert torch.empty(64, device="cuda").isnan().all()


def test_a_copy_that_does_not_block_arrives_only_once_the_host_waits():
    pinned = torch.zeros(4, pin_memory=True)
    pinned.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert pinned.isnan().all()
    event.synchronize()
    assert pinned.tolist() == [1, 1, 1, 1]


def test_registered_memory_is_pinned():
    tensor = torch.zeros(1024)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    assert tensor.is_pinned()
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr()))
    assert not tensor.is_pinned()


def test_random_numbers_follow_the_devices_generator():
    host_state = torch.get_rng_state()
    torch.cuda.manual_seed(1)
    first = torch.randn(4, device="cuda")
    second = torch.randn(4, device="cuda")
    torch.cuda.manual_seed(1)
    assert torch.equal(torch.randn(4, device="cuda"), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)


WAITS = {
    "item": (1, lambda values: values[0].item()),
    "nonzero": (1, lambda values: values.nonzero()),
    "boolean index": (1, lambda values: values[values > 0]),
    "list as index": (1, lambda values: values[[0, 1]]),
    "tolist": (1, lambda values: values.tolist()),
    "tensor from a list": (1, lambda values: torch.tensor([1], device="cuda")),
    "pageable copy": (1, lambda values: values.copy_(torch.ones(4), non_blocking=True)),
    "blocking pinned copy": (1, lambda values: values.copy_(torch.ones(4, pin_memory=True))),
    "synchronize": (1, lambda values: torch.cuda.synchronize()),
    "pinned copy": (0, lambda values: values.copy_(torch.ones(4, pin_memory=True), non_blocking=True)),
    "masked fill": (0, lambda values: values.__setitem__(values > 0, 2.0)),
    "arithmetic": (0, lambda values: (values * 2).sum()),
}


@pytest.mark.parametrize("case", WAITS)
def test_host_waits_are_counted(case):
    expected, action = WAITS[case]
    values = torch.ones(4, device="cuda")
    with counting() as counts:
        action(values)
    assert counts.waits.total() == expected


def test_launches_and_bytes_are_counted():
    values = torch.ones(4, device="cuda")
    before = machine_bytes_to_host()
    with counting() as counts:
        values.view(2, 2).exp()
        torch.UntypedStorage(16).copy_(values.untyped_storage())
        values[:2].copy_(torch.ones(2).pin_memory())
    assert counts.launches == {"exp": 1}
    assert counts.to_host == {"pageable": 16}
    assert machine_bytes_to_host() - before == 16
    assert counts.to_device == {"pinned": 8}


def output_and_gradients(function, tensors, device, dtype):
    tensors = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in tensors]
    output = function(*tensors)
    output.backward(torch.linspace(-1, 1, output.numel()).view(output.shape).to(output))
    return [tensor.detach().float().cpu() for tensor in (output, *(tensor.grad for tensor in tensors))]


def assert_matches_the_cpu(function, reference, shapes, dtype):
    """bfloat16 keeps 8 bits, and these results are of the order of 1."""
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    tolerance = 1e-5 if dtype == torch.float32 else 2**-6
    actual = output_and_gradients(function, tensors, "cuda", dtype)
    expected = output_and_gradients(reference, tensors, "cpu", torch.float32)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("kernel", "dtype", "key_heads"),
    [
        ("flash", torch.bfloat16, 2),
        ("cudnn", torch.bfloat16, 2),
        ("efficient", torch.float32, 4),
        ("math", torch.float32, 2),
    ],
)
def test_each_attention_kernel_that_torch_chooses_matches_the_cpu(kernel, dtype, key_heads):
    def attend(query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=key_heads < 4)

    allowed = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if kernel == "cudnn":
        allowed.insert(0, SDPBackend.CUDNN_ATTENTION)
    with sdpa_kernel(allowed, set_priority=True), counting() as counts:
        assert_matches_the_cpu(attend, attend, [(2, 4, 5, 16), *[(2, key_heads, 5, 16)] * 2], dtype)
    assert counts.attention == {kernel: 1}


def test_packed_attention_is_causal_from_the_bottom_right_within_a_window():
    """Two sequences: 3 queries on 3 keys, and 2 queries on 5 keys. A query sees its own key and the two before."""
    seen = torch.zeros(5, 8, dtype=torch.bool)
    for row, (first, last) in enumerate([(0, 0), (0, 1), (0, 2), (4, 6), (5, 7)]):
        seen[row, first : last + 1] = True
    cu_q, cu_k = (torch.tensor(ends, dtype=torch.int32, device="cuda") for ends in ([0, 3, 5], [0, 3, 8]))

    def flash(query, key, value):
        return varlen_attn(query, key, value, cu_q, cu_k, 3, 5, window_size=(2, 0), enable_gqa=True)

    def masked(*tensors):
        by_head = [tensor.transpose(0, 1) for tensor in tensors]
        return functional.scaled_dot_product_attention(*by_head, seen, enable_gqa=True).transpose(0, 1)

    assert_matches_the_cpu(flash, masked, [(5, 4, 16), (8, 2, 16), (8, 2, 16)], torch.bfloat16)


def test_the_fused_norm_matches_the_cpu():
    def norm(values, weight):
        return functional.rms_norm(values, (8,), weight, 1e-6)

    with counting() as counts:
        assert_matches_the_cpu(norm, norm, [(2, 3, 8), (8,)], torch.float32)
    assert counts.launches["_fused_rms_norm_backward"] == 1


def test_products_of_bfloat16_can_be_summed_in_float32():
    left = torch.tensor([[256.0, 1.0]], dtype=torch.bfloat16, device="cuda")
    right = torch.ones(2, 1, dtype=torch.bfloat16, device="cuda")
    total = torch.mm(left, right, out_dtype=torch.float32)
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    assert total.item() == 514


def test_fused_adam_and_grouped_products_match_the_cpu():
    def trained(device):
        weights = torch.linspace(-1, 1, 128, device=device).view(2, 8, 8).requires_grad_()
        ends = torch.tensor([3, 8], dtype=torch.int32, device=device)
        torch._grouped_mm(torch.eye(8, device=device), weights, ends).square().sum().backward()
        torch.optim.AdamW([weights], lr=0.1, fused=True).step()
        return weights.detach().cpu()

    torch.testing.assert_close(trained("cuda"), trained("cpu"))


def test_a_process_that_needs_no_torch_does_not_import_it():
    assert run_python("import sys; print('torch' in sys.modules)") == ["False"]


@pytest.mark.slow
def test_a_child_sees_only_its_visible_devices_and_runs_out_of_memory():
    source = """if True:
        import torch
        print(torch.cuda.device_count(), str(torch.cuda.get_device_properties(0).uuid)[-1])
        kept = torch.ones(40 << 20, dtype=torch.uint8, device="cuda")
        try:
            torch.empty(40 << 20, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            print("full", kept.max().item())
    """
    machine = environment(gpus=4, memory_mib=64) | {"CUDA_VISIBLE_DEVICES": "3", "PYTHONPATH": ""}
    for allocator in ("expandable_segments:False", "expandable_segments:True"):
        assert run_python(source, **machine, PYTORCH_ALLOC_CONF=allocator) == ["1", "3", "full", "1"]


@pytest.mark.slow
def test_another_process_writes_through_an_ipc_handle_and_sees_the_memory_in_use():
    shared = torch.zeros(2**24, device="cuda")
    _, arguments = torch.multiprocessing.reductions.reduce_tensor(shared)
    source = f"""if True:
        import pickle, torch
        free, total = torch.cuda.mem_get_info()
        print(total - free)
        torch.multiprocessing.reductions.rebuild_cuda_tensor(*pickle.loads({pickle.dumps(arguments)})).add_(3)
    """
    (used,) = run_python(source)
    assert int(used) >= shared.nbytes
    assert shared.min().item() == 3
