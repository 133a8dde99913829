"""Inductor writes each phase for an H100 that is not there, and Triton compiles it. No value is checked."""

import re
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from tests.builders import trainer_for
from tests.test_checks import FAMILIES, METHODS
from torch_utils import compiled

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests do more")]
pytest.importorskip("triton")

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    gcnArchName="H100",
)
HOST_READ = re.compile(r"\.item\(\)|_local_scalar_dense|empty_strided_cpu\(|cpp_fused|\.synchronize\(")


class Written(BaseException):
    """Ends a compilation before its code is loaded, which needs the device."""


def code_for_h100(module, example):
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering

    graph = compiled.traced(module, example)

    def moved(device):
        return CUDA if device.type == "meta" else device

    for node in graph.graph.nodes:
        node.args, node.kwargs = tree_map_only(torch.device, moved, (node.args, dict(node.kwargs)))
        node.meta.pop("val", None)
        if node.target in (aten.view.default, aten._unsafe_view.default):  # A GPU has other strides.
            node.target = aten.reshape.default
    graph.recompile()

    def write(lowering):
        raise Written(lowering.codegen()[0].value)

    pretences = {
        "torch.cuda.get_device_properties": lambda *_: H100,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": lambda *_: H100,
        "torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties": lambda *_: H100,
        "torch.cuda.get_device_capability": lambda *_: (9, 0),
        "torch._inductor.compile_fx._check_triton_bf16_support": lambda _: None,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda._lazy_init": lambda: None,
        "torch._inductor.scheduler.has_triton": lambda: True,
        "torch.utils._triton.triton_hash_with_backend": lambda: "sm_90",
    }
    options = compiled.options_for(CUDA) | {
        "joint_graph_constant_folding": False,
        "pattern_matcher": False,
        "fx_graph_cache": False,
        "compile_threads": 1,
    }
    with ExitStack() as stack, torch.no_grad():
        for name, pretence in pretences.items():
            stack.enter_context(patch(name, pretence))
        stack.enter_context(patch.object(GraphLowering, "compile_to_module", write))
        mode = FakeTensorMode(allow_non_fake_inputs=True)

        def fake(x):
            with mode:
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=moved(x.device))

        inputs = [*map(fake, [*compiled.tensors_of(module), *example])]
        with pytest.raises(Written) as written:
            compile_fx(graph, inputs, config_patches=options)
    return written.value.args[0]


def binary_of(source):
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.triton_heuristics import StaticTritonCompileResult

    name = re.search(r"^def (triton_\w+)", source, re.MULTILINE)[1]
    with (
        patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        patch.object(StaticTritonCompileResult, "can_statically_launch", lambda *_: None),
    ):
        kernel = getattr(PyCodeCache.load(source), name)
        return kernel._precompile_config(kernel.configs[0]).kernel


@pytest.mark.parametrize(
    ("family", "precision"),
    [("stylegan2", "fp16"), ("insgen", "fp16"), ("projected", "fp32"), ("quick", "bf16")],
)
def test_each_phase_reads_nothing_on_the_host_and_its_kernels_compile(family, precision):
    for phase in trainer_for("meta", **METHODS | FAMILIES[family], precision=precision).phases:
        code = code_for_h100(phase.eager, phase.rounds[0])
        assert not HOST_READ.search(code), phase.name
        sources = re.findall(r"async_compile\.triton\('\w+', '''(.*?)'''", code, re.DOTALL)
        assert len(sources) > 10
        for source in sources:
            assert "sm_90" in binary_of(source).asm["ptx"]


def test_a_host_read_would_be_found():
    class Reading(torch.nn.Linear):
        def forward(self, x):
            return [super().forward(x) * torch.rand(2).exp().sum()]

    assert HOST_READ.search(code_for_h100(Reading(2, 2, device="meta"), [torch.ones(2, device="meta")]))
