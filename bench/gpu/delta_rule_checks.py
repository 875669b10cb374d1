"""FLA's kernels on packed samples, held against transformers' PyTorch code on each sample alone, on the CPU."""

import copy
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import Qwen3NextConfig
from transformers.models.qwen3_next import modeling_qwen3_next

from bench.gpu.errors import CheckFailedError
from nrl_trainer.backends import delta_rule
from nrl_trainer.backends.attention_segments import AttentionSegments
from nrl_trainer.backends.fsdp.recurrent_layers import RecurrentLayers

_GPU = torch.device("cuda")
_BOUNDS = {torch.bfloat16: 3e-2, torch.float32: 5e-3}  # Of the relative error. In float32 the kernels use TF32.
_WIDTH = 64
_PYTORCH_RULE = inspect.unwrap(modeling_qwen3_next.torch_chunk_gated_delta_rule)


def measure(folder: Path, *, tiny: bool) -> dict[str, Any]:
    if not delta_rule.uses_fla(_GPU):
        raise CheckFailedError(["this Python has no fla-core; use the CUDA image's"], {})
    lengths = [70, 1, 9] if tiny else [150, 700, 1, 333, 64]  # The kernels work in chunks of 64 tokens.
    head_size = 16 if tiny else 128
    errors = {}
    problems = []
    for dtype, bound in _BOUNDS.items():
        for backend, check in (("fsdp", _layer_error), ("megatron", _rule_error)):
            torch.manual_seed(0)
            case = f"{backend} {dtype}"
            errors[case] = check(lengths, head_size, dtype)
            if not errors[case] < bound:
                problems.append(f"the delta rule is wrong for {case}")
    if problems:
        raise CheckFailedError(problems, errors)
    return errors


def _layer_error(lengths: list[int], head_size: int, dtype: torch.dtype) -> float:
    """Checks transformers' layer as FSDP2 runs it, which must call the kernel once."""
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    sizes = {"hidden_size": _WIDTH, "linear_key_head_dim": head_size, "linear_value_head_dim": head_size}
    cpu_layer = modeling_qwen3_next.Qwen3NextGatedDeltaNet(Qwen3NextConfig(**heads, **sizes), layer_idx=0)
    cpu_layer.A_log.data.fill_(-4)  # The state then lasts long enough that a leak would show.
    layer = copy.deepcopy(cpu_layer).to(_GPU, dtype)
    RecurrentLayers([layer]).lengths = lengths

    def packed(hidden: Tensor) -> Tensor:
        rule = modeling_qwen3_next.torch_chunk_gated_delta_rule
        with mock.patch.object(modeling_qwen3_next, "torch_chunk_gated_delta_rule", side_effect=rule) as counted:
            output: Tensor = layer(hidden)
        counted.assert_called_once()
        return output

    def alone(hidden: Tensor) -> Tensor:
        with mock.patch.object(modeling_qwen3_next, "torch_chunk_gated_delta_rule", _PYTORCH_RULE):
            output: Tensor = cpu_layer(hidden)
        return output

    return _worst_error(packed, alone, [torch.randn(1, sum(lengths), _WIDTH)], lengths, dtype)


def _rule_error(lengths: list[int], head_size: int, dtype: torch.dtype) -> float:
    """Checks the function that our layer for Megatron calls."""
    segments = AttentionSegments.of(lengths, None, _GPU)

    def packed(query: Tensor, key: Tensor, value: Tensor, log_decays: Tensor, strengths: Tensor) -> Tensor:
        return delta_rule.gated_delta_rule(query, key, value, log_decays.float(), strengths, segments)

    def alone(*tensors: Tensor) -> Tensor:
        output: Tensor = _PYTORCH_RULE(*tensors, use_qk_l2norm_in_kernel=True)[0]
        return output

    shape = (1, sum(lengths), 2)
    inputs = [*torch.randn(3, *shape, head_size), -0.05 * torch.rand(shape), torch.rand(shape)]
    return _worst_error(packed, alone, inputs, lengths, dtype)


def _worst_error(
    packed: Callable[..., Tensor],
    alone: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    lengths: list[int],
    dtype: torch.dtype,
) -> float:
    """The largest relative error among the output and the inputs' gradients. The inputs are [1, token, ...]."""
    on_gpu = [tensor.to(_GPU, dtype).requires_grad_() for tensor in inputs]
    on_cpu = [tensor.detach().cpu().float().requires_grad_() for tensor in on_gpu]
    output = packed(*on_gpu)
    samples = zip(*(tensor.split(lengths, dim=1) for tensor in on_cpu), strict=True)
    exact = torch.cat([alone(*sample) for sample in samples], dim=1)
    direction = torch.randn_like(exact)
    actual = [output, *torch.autograd.grad(output, on_gpu, direction.to(_GPU, dtype))]
    expected = [exact, *torch.autograd.grad(exact, on_cpu, direction)]
    errors = [(one.cpu() - other).norm() / other.norm() for one, other in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()
