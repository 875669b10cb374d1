"""Linear layers by oneDNN, beside PyTorch's own. Small whole numbers make every order of summing exact."""

import copy

import pytest
import torch
from torch import nn

from nrl_trainer import cpu_linear


def whole_numbers(*shape):
    return torch.randint(-2, 3, shape).float()


def output_and_gradients(layer, x, grad_output):
    output = layer(x)
    return output, torch.autograd.grad(output, [x, *filter(lambda p: p.requires_grad, layer.parameters())], grad_output)


@pytest.mark.parametrize("rows", [(0,), (1,), (5,), (1, 33), (2, 7)], ids=str)
@pytest.mark.parametrize(("has_bias", "is_frozen"), [(False, False), (True, False), (False, True)])
def test_the_output_and_the_gradients_are_pytorchs(rows, has_bias, is_frozen):
    torch.manual_seed(0)
    plain = nn.Linear(200, 330, bias=has_bias).requires_grad_(not is_frozen)
    for parameter in plain.parameters():
        parameter.data = whole_numbers(*parameter.shape)
    quick = copy.deepcopy(plain)
    cpu_linear.use_in(quick)
    x = whole_numbers(*rows, 400)[..., ::2].requires_grad_()  # It is not contiguous.
    grad_output = whole_numbers(*rows, 330)
    expected = output_and_gradients(plain, x, grad_output)
    torch.testing.assert_close(output_and_gradients(quick, x, grad_output), expected, rtol=0, atol=0)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="PyTorch takes no MKL here")
@pytest.mark.parametrize(("width", "takes_onednn"), [(16, False), (256, True)])
def test_only_a_large_layer_takes_onednn(width, takes_onednn):
    with torch.profiler.profile() as profile:
        cpu_linear.linear(torch.ones(3, width), torch.ones(width, width))
    assert any("mkldnn" in event.name for event in profile.events()) == takes_onednn
