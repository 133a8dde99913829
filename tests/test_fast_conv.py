import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from tests.helpers import relative_error
from torch_utils.ops import cpu_conv
from torch_utils.ops.upsampled_conv import mix_then_spread, spread_then_blur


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
        ((16, 13), 3, 1, 1, False),  # Minimal filtering
        ((16, 13), 3, 1, 1, True),
    ],
)
def test_rewritten_convolutions_keep_their_values_and_gradients(
    layout, sides, size, stride, padding, transposed, monkeypatch
):
    monkeypatch.setattr(cpu_conv, "MIN_CHANNELS", 1)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")

    def both_passes(x, weight):
        y = (F.conv_transpose2d if transposed else F.conv2d)(x, weight, None, stride, padding)
        return y, *torch.autograd.grad(y.square().sum(), (x, weight))

    shapes = (5, 4, *sides), (*((4, 6) if transposed else (6, 4)), size, size)
    inputs = [torch.randn(shape).contiguous(memory_format=layout).requires_grad_() for shape in shapes]
    graph = make_fx(both_passes, cpu_conv.DECOMPOSITIONS, tracing_mode="fake")(*inputs)
    assert ("patch_weight_gradient" in graph.code) == (sides[0] != 16)
    for actual, expected in zip(graph(*inputs), both_passes(*inputs), strict=True):
        assert relative_error(actual, expected) < 3e-5
