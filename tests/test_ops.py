"""The operations against plain formulations, to the second derivative."""

import numpy as np
import pytest
import scipy.signal
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

from tests.helpers import relative_error
from torch_utils.ops import winograd
from torch_utils.ops.conv2d_resample import conv2d_resample
from torch_utils.ops.grid_sample import grid_sample
from torch_utils.ops.upfirdn2d import downsample2d, setup_filter, upfirdn2d, upsample2d

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def differentiable_twice(function, *inputs):
    inputs = [x.double().requires_grad_() for x in inputs]
    return gradcheck(function, inputs, fast_mode=True) and gradgradcheck(function, inputs, fast_mode=True)


@quick
@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 4),
    st.lists(st.integers(-1, 4), min_size=4, max_size=4),
)
def test_upfirdn2d_is_zero_stuffing_padding_convolution_and_slicing(up, down, taps, padding):
    x, f = torch.randn(1, 2, 7, 8).double(), torch.rand(taps, taps + 1).double()
    stuffed = torch.zeros(2, 7 * up, 8 * up).double()
    stuffed[:, ::up, ::up] = x[0]
    expected = [
        scipy.signal.convolve2d(plane, f, "valid")[::down, ::down] for plane in F.pad(stuffed, padding)
    ]
    assert relative_error(upfirdn2d(x, f, up, down, padding)[0], np.stack(expected)) < 1e-12
    assert differentiable_twice(lambda x: upfirdn2d(x, f, up, down, padding), x)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize("correlate", [True, False])
def test_conv2d_resample_is_resampling_around_a_convolution(kernel, up, down, correlate):
    # A black frame, since the plain form pads between its two steps and the joined one before both.
    x, w, f = (
        F.pad(torch.randn(2, 3, 4, 6), [2] * 4),
        torch.randn(5, 3, kernel, kernel),
        setup_filter([1, 3, 3, 1]),
    )

    def ours(x, w):
        return conv2d_resample(x, w, f, up, down, kernel // 2, flip_weight=correlate)

    expected = F.conv2d(
        upsample2d(x, f) if up > 1 else x, w if correlate else w.flip(2, 3), padding=kernel // 2
    )
    assert relative_error(ours(x, w), downsample2d(expected, f) if down > 1 else expected) < 1e-6
    assert differentiable_twice(ours, x, w)


def test_grid_sample_has_a_second_derivative():
    grid = torch.rand(2, 5, 4, 2).double() * 2.4 - 1.2
    assert differentiable_twice(lambda image: grid_sample(image, grid), torch.randn(2, 3, 6, 7))


@quick
@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 3), st.integers(1, 11))
def test_minimal_filtering_is_convolution(batch, inputs, outputs, tiles, width):
    x, y = (torch.randn(batch, channels, tiles * winograd.ROWS, width) for channels in (inputs, outputs))
    w = torch.randn(outputs, inputs, 3, 3)
    assert relative_error(winograd.conv(x, w), F.conv2d(x, w, padding=1)) < 2e-5
    assert (
        relative_error(winograd.weight_gradient(x, y), torch.nn.grad.conv2d_weight(x, w.shape, y, padding=1))
        < 2e-5
    )
