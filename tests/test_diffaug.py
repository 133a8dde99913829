import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from dnnlib import UserError
from tests.helpers import relative_error
from training.augment.diffaug import DiffAugment


def plain(image, uniforms, shift, centre, ratio):
    """One [C, H, W] image, one operation at a time."""
    image = image + uniforms[0] - 0.5
    image = image.mean(0) + (image - image.mean(0)) * 2 * uniforms[1]
    image = image.mean() + (image - image.mean()) * (uniforms[2] + 0.5)
    result = np.zeros_like(image)
    sides = np.array(image.shape[1:])
    hole = np.floor(sides * ratio + 0.5)
    for pixel in map(np.array, np.ndindex(*sides)):
        source, in_hole = pixel + shift, pixel - (centre - hole // 2)
        if ((source >= 0) & (source < sides)).all() and not ((in_hole >= 0) & (in_hole < hole)).all():
            result[:, *pixel] = image[:, *source]
    return result


@pytest.mark.parametrize("seed", range(8))
def test_matches_the_definition(seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    x = torch.randn(3, random.choice([1, 3]), *random.integers(5, 20, 2))
    if seed % 2:
        x = x.contiguous(memory_format=torch.channels_last)
    pipe = DiffAugment(cutout_ratio=random.choice([0.2, 0.5]))
    draws = [pipe.draw(name, x) for name in pipe.operations]
    columns = zip(x.numpy(), *(drawn.T.numpy() for drawn in draws), strict=True)
    expected = np.stack([plain(*arguments, pipe.cutout_ratio) for arguments in columns])
    assert relative_error(pipe.transform(x, draws), expected) < 1e-6


@pytest.mark.parametrize(
    ("name", "ratio", "values"),
    [("translation", 0.5, range(-3, 4)), ("cutout", 0.5, range(21)), ("cutout", 0.25, range(20))],
)
def test_draws_cover_the_published_ranges(name, ratio, values):
    drawn = DiffAugment(cutout_ratio=ratio).draw(name, torch.empty(2000, 1, 20, 20))
    assert [axis.unique().tolist() for axis in drawn] == [list(values)] * 2
    assert not torch.equal(*drawn)


def test_each_image_and_call_gets_its_own_draw():
    x, pipe = torch.randn(1, 3, 16, 16).expand(2, -1, -1, -1), DiffAugment()
    first = pipe(x)
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first, pipe(x))


def test_policy_selects_operations():
    x = torch.randn(4, 3, 16, 16)
    y = DiffAugment("cutout")(x)
    assert ((y == x) | (y == 0)).all()
    assert (y == 0).flatten(1).any(1).all()


def test_first_and_second_derivatives():
    x, pipe = torch.randn(2, 3, 5, 5, dtype=torch.float64, requires_grad=True), DiffAugment()
    draws = [torch.rand(3, 2), torch.tensor([[1, -1], [0, 1]]), torch.tensor([[0, 3], [2, 4]])]
    assert torch.autograd.gradcheck(lambda x: pipe.transform(x, draws), x)
    assert torch.autograd.gradgradcheck(lambda x: pipe.transform(x, draws).square(), x, fast_mode=True)


def test_gradient_penalty_traces_and_runs_on_meta():
    pipe = DiffAugment()

    def penalty_gradient(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(pipe(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    x = torch.randn(2, 3, 8, 8)
    results = []
    for function in penalty_gradient, make_fx(penalty_gradient, tracing_mode="fake")(x):
        torch.manual_seed(1)
        results.append(function(x))
    assert relative_error(*results) < 1e-6
    assert penalty_gradient(x.to("meta")).shape == x.shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["colour"], "colour.*color"), ([""], "no operation"), (["cutout", 0], "ratio")],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        DiffAugment(*arguments)
