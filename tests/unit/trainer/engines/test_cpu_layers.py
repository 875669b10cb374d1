"""Our quicker layers for vLLM on a CPU, beside the plain arithmetic."""

from types import SimpleNamespace

import pytest
import torch

from nrl_trainer.engines.vllm.cpu import layers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [1, 5, 200])
@pytest.mark.parametrize("biased", [False, True])
def test_linear(rows, biased):
    x, weight, bias = (torch.randint(-2, 3, shape).bfloat16() for shape in ((rows, 16), (24, 16), (24,)))
    output = layers.linear(None, x, weight, bias if biased else None)
    assert output.is_contiguous()
    assert torch.equal(output, x @ weight.T + bias * biased)


def test_norm_leaves_its_inputs_alone():
    x = torch.randn(3, 8)
    residual = torch.randn(3, 8)
    weight = torch.randn(8)
    layer = SimpleNamespace(variance_size_override=None, has_weight=True, weight=weight, variance_epsilon=0.1)
    normed, total = layers.norm(layer, x, residual)
    torch.testing.assert_close(total, x + residual)
    torch.testing.assert_close(normed, total / (total.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight)
    assert torch.equal(layers.norm(layer, total), normed)


def test_rotation_is_that_of_complex_numbers():
    angles = torch.randn(9, 4)
    positions = torch.tensor([7, 0, 3])
    query_and_key = torch.randn(3, 5 * 8)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    layer = SimpleNamespace(head_size=8, rotary_dim=8, is_neox_style=True, cos_sin_cache=table)
    query, key = layers.rotate(layer, positions, query_and_key[:, :24], query_and_key[:, 24:].view(3, 2, 8))
    rotated = torch.complex(*query_and_key.view(3, 5, 8).chunk(2, -1)) * (1j * angles[positions, None]).exp()
    expected = torch.cat([rotated.real, rotated.imag], -1)
    torch.testing.assert_close((query, key), (expected[:, :3].flatten(1), expected[:, 3:]))


def test_a_subclass_keeps_its_own_arithmetic():
    base = type("Base", (), {"forward_native": lambda _: "plain"})
    same = type("Same", (base,), {})
    other = type("Other", (base,), {"forward_native": lambda _: "other"})
    layers.override_forward(base, lambda _: "quick")
    assert [layer_class().forward_cpu() for layer_class in (base, same, other)] == ["quick", "quick", "other"]
