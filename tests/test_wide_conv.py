import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.helpers import relative_error
from torch_utils.ops.upsampled_conv import mix_then_spread, spread_then_blur
from torch_utils.ops.wide_conv import WideConvolution, weight_grad


def assert_same_function(actual, expected, x, weight):
    inputs = x.requires_grad_(), weight.requires_grad_()
    outputs = actual(*inputs), expected(*inputs)
    assert relative_error(*outputs) < 1e-5
    upstream = torch.randn_like(outputs[0])
    for gradients in zip(*(torch.autograd.grad(y, inputs, upstream) for y in outputs), strict=True):
        assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("function", [mix_then_spread, spread_then_blur])
@pytest.mark.parametrize("seed", range(4))
def test_upsampled_convolution(function, seed):
    batch, channels, out_channels, height, width = np.random.default_rng(seed).integers(1, 7, 5)
    assert_same_function(
        function,
        lambda x, weight: F.conv2d(F.interpolate(x, scale_factor=2), weight, padding=1),
        torch.randn(batch, channels, height, width),
        torch.randn(out_channels, channels, 3, 3),
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("sides", "size", "stride", "padding", "transposed"),
    [
        ((20, 30), 3, 1, 1, False),  # Several images to a band
        ((50, 47), 3, 1, 1, False),  # Uneven bands to an image
        ((15, 14), 4, 2, 1, False),
        ((7, 7), 4, 1, 0, False),
        ((6, 9), 3, 2, 0, True),
    ],
)
def test_wide_convolution(layout, sides, size, stride, padding, transposed):
    plain = F.conv_transpose2d if transposed else F.conv2d
    assert_same_function(
        lambda x, weight: WideConvolution.apply(x, weight, stride, padding, transposed),
        lambda x, weight: plain(x, weight, None, stride, padding),
        torch.randn(5, 4, *sides).contiguous(memory_format=layout),
        torch.randn(*((4, 6) if transposed else (6, 4)), size, size).contiguous(memory_format=layout),
    )


def test_operator_declares_its_result():
    x, grad = torch.randn(2, 4, 8, 8), torch.randn(2, 6, 8, 8)
    real, declared = (weight_grad(x.to(device), grad.to(device), 5, 1, 2) for device in ("cpu", "meta"))
    assert (declared.shape, declared.stride()) == (real.shape, real.stride())
