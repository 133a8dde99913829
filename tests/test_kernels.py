"""The Triton kernels against plain PyTorch: on a GPU, or else in Triton's interpreter."""

import importlib
import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from tests.builders import gradient_of, trainer_for
from tests.helpers import relative_error
from torch_utils.ops import bias_act, kernels, upfirdn2d

triton = pytest.importorskip("triton")

KERNELS = {"upfirdn2d": ["resample_kernel"], "bias_act": ["activate_kernel", "slope_kernel"]}
ROUNDING = {torch.float32: 1e-6, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LAYOUTS = (torch.contiguous_format, torch.channels_last)
ADMITTED = {name: {} for name in KERNELS}  # Kept between tests, since the interpreter is slow.
quick = settings(
    max_examples=15,
    deadline=None,
    derandomize=True,
    phases=[Phase.generate],  # Shrinking would take minutes in the interpreter.
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)


class Spy:
    def __init__(self, kernel, runner, launches):
        self.kernel, self.runner, self.launches = kernel, runner, launches

    def __getitem__(self, grid):
        def launch(*arguments):
            self.launches.append((self.kernel, arguments))
            self.runner[grid](*arguments)

        return launch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def launches(device, monkeypatch):
    """Sends the public functions to the kernels, and lists each launch."""
    from triton.runtime.interpreter import InterpretedFunction

    seen = []
    monkeypatch.setattr(kernels, "DEVICE_TYPE", device)
    monkeypatch.setattr(kernels, "allowed", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for operation in (bias_act, upfirdn2d):
        monkeypatch.setattr(operation.KERNEL, "_modules", ADMITTED[operation.KERNEL.name])
        module = importlib.import_module(f"torch_utils.ops.triton_{operation.KERNEL.name}")
        for name in KERNELS[operation.KERNEL.name]:
            kernel = getattr(module, name)
            runner = kernel if device == "cuda" else InterpretedFunction(kernel.fn)
            monkeypatch.setattr(module, name, Spy(kernel, runner, seen))
    return seen


def two_derivatives(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    first = torch.autograd.grad(y, inputs, y / 8, create_graph=True)  # Small, for float16's sums.
    return [y, *first, *torch.autograd.grad(first, inputs, first)]


def assert_agrees(launches, function, *inputs):
    """With float64, which no kernel serves."""
    function(*inputs)
    launches.clear()
    expected = two_derivatives(function, *(x.double() for x in inputs))
    assert not launches
    actual = two_derivatives(function, *inputs)
    assert len(launches) >= 4
    assert [each.dtype for each in actual] == [inputs[0].dtype] * len(actual)
    assert max(map(relative_error, actual, expected)) < ROUNDING[inputs[0].dtype]
    return actual[0]


@quick
@given(
    dtype=st.sampled_from(list(ROUNDING)),
    layout=st.sampled_from(LAYOUTS),
    channels=st.sampled_from([1, 3]),
    up=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    down=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    taps=st.sampled_from([(1, 1), (4, 4), (2, 3), (5,)]),
    padding=st.lists(st.integers(-1, 4), min_size=4, max_size=4),
    flip=st.booleans(),
)
def test_upfirdn2d_kernel(device, launches, dtype, layout, channels, up, down, taps, padding, flip):
    torch.manual_seed(0)
    x, f = torch.randn(2, channels, 8, 9).to(device, dtype, memory_format=layout), torch.rand(taps).to(device)
    y = assert_agrees(launches, lambda x: upfirdn2d.upfirdn2d(x, f / f.sum(), up, down, padding, flip, 2), x)
    assert y.is_contiguous(memory_format=layout)


@pytest.mark.parametrize(("shape", "layout"), [((1, 2, 20, 40), LAYOUTS[0]), ((1, 70, 3, 6), LAYOUTS[1])])
def test_upfirdn2d_kernel_spans_blocks_and_reads_views(device, launches, shape, layout):
    x, f = torch.randn(shape).to(device, memory_format=layout), torch.rand(2, 2, device=device) / 2
    assert_agrees(launches, lambda x: upfirdn2d.upsample2d(x[:, :, 1:, ::2], f), x)


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [
        {"act": "lrelu"},
        {"act": "lrelu", "alpha": 0.5, "gain": 3, "clamp": 2.3},
        {"act": "relu"},
        {"clamp": 1.81},
    ],
)
def test_bias_act_kernel(device, launches, dtype, layout, options):
    x, b = (torch.randint(-16, 17, shape).to(device, dtype) / 8 for shape in ((3, 5, 9, 11), (5,)))
    x = x.contiguous(memory_format=layout)
    y = assert_agrees(launches, lambda x, b: bias_act.bias_act(x, b, **options), x, b)
    assert y.stride() == x.stride()
    assert_agrees(launches, lambda x: bias_act.bias_act(x[..., ::2], **options), x)
    assert_agrees(launches, lambda x, b: bias_act.bias_act(x, b, 3, **options), x.transpose(1, 3), b)


def test_bias_act_kernel_keeps_nan_for_the_trainer_to_count(device, launches):
    y = bias_act.bias_act(torch.tensor([[torch.nan, torch.inf, -9]], device=device), act="lrelu", clamp=2)
    assert launches
    torch.testing.assert_close(y.cpu(), torch.tensor([[torch.nan, 2, -2]]), equal_nan=True)


@pytest.mark.parametrize("name", ["Greg", "Dreg"])
def test_second_order_phases_agree_through_the_kernels(device, launches, name, monkeypatch):
    trainer = trainer_for(device, resolution=8, batch=2, cmax=4, aug=["noaug"])
    fast = gradient_of(trainer, name)
    assert len({kernel for kernel, _ in launches}) == 3
    monkeypatch.setattr(kernels, "allowed", False)
    assert relative_error(fast, gradient_of(trainer, name)) < 1e-4


def test_a_traced_phase_calls_the_filter_kernel_and_leaves_the_rest_to_the_compiler(device, launches):
    def block(x, f):
        return bias_act.bias_act(upfirdn2d.upsample2d(x, f), act="lrelu")

    inputs = torch.randn(1, 2, 4, 4, device=device), torch.rand(4, 4, device=device)
    expected = block(*inputs)
    graph = make_fx(block, tracing_mode="fake")(*inputs)
    assert "frugan.resample" in graph.code and "leaky_relu" in graph.code
    assert relative_error(graph(*inputs), expected) < 1e-6


def test_a_wrong_kernel_is_named_once_and_left_out(device, launches, monkeypatch, capsys):
    module = importlib.import_module("torch_utils.ops.triton_upfirdn2d")
    right = module.correlate
    monkeypatch.setattr(upfirdn2d.KERNEL, "_modules", {})
    monkeypatch.setattr(module, "correlate", lambda *arguments: 1.1 * right(*arguments))
    x = torch.randn(1, 2, 4, 4, device=device)
    with torch.inference_mode():
        assert all(torch.equal(upfirdn2d.upfirdn2d(x, None), x) for _ in range(2))
    assert capsys.readouterr().err.count("upfirdn2d runs without its torch.float32 kernel") == 1


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("device", ["cpu"])
def test_kernels_compile_for(capability, launches, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for dtype, layout, operation in itertools.product(ROUNDING, LAYOUTS, (bias_act, upfirdn2d)):
        x = torch.ones(1, 5, 2, 2).to(dtype, memory_format=layout).requires_grad_()
        operation.KERNEL.trial(x).sum().backward()

    # The launcher's own route from real arguments to a binary, with a stand-in for the driver.
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    variants = {(kernel, args[0].dtype, args[0].is_contiguous()): args for kernel, args in launches}
    assert len({key[:2] for key in variants}) == 9
    for (kernel, *_), arguments in variants.items():
        compiled = kernel.warmup(*arguments, grid=(1,))
        assert f"sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
