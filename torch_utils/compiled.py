"""Compile a module whose forward pass takes gradients itself."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from dnnlib import UserError, atomic_path
from torch_utils.ops import cpu_conv

INDUCTOR_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # Eager's random stream, so that the two can be compared number for number.
    "reorder_for_locality": False,  # In torch 2.11 these two change the order of the draws.
    "reorder_for_peak_memory": False,
}
CPU_OPTIONS = {
    # One file for all kernels, since each file costs the compiler a second. Their caller needs no optimising.
    "cpp_wrapper": True,
    "cpp_wrapper_build_separate": True,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "size_asserts": False,  # Shapes never change. A GPU keeps them, since a graph's replay skips them anyway.
    "cpp.enable_floating_point_contract_flag": "fast",  # Fused multiply-adds, as in PyTorch's own kernels.
}
GPU_OPTIONS = {
    # Tuning while compiling feeds the kernels random numbers, from which they would compute wild indices.
    "triton.autotune_at_compile_time": False,
    "triton.mix_order_reduction": False,  # In torch 2.14 it fails an assertion on StyleGAN2's phases.
}


@contextmanager
def _hurried() -> Iterator[None]:
    """Inductor writes the same kernels without two things that take over a quarter of the time.

    The collector keeps walking graphs that stay alive. And each index is handed to `sympy.simplify`,
    though with static shapes it is a sum of terms that cannot be simpler.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        with mock.patch("sympy.simplify", lambda expression, **_: expression):
            yield
    finally:
        if collecting:
            gc.enable()


@_hurried()
def compile_module(
    module: nn.Module, example: Sequence[Tensor], identity: str | None = None
) -> Callable[..., Sequence[Tensor]]:
    """A function that does what `module(*inputs)` does, for inputs like `example`.

    `torch.compile` cannot differentiate a compiled backward pass, which R1 and path length need. So
    the forward and backward passes are traced into one flat graph, which is compiled as inference.
    The module's tensors are inputs of that graph: update them in place, and never replace them.
    An `identity` stands for that graph, and finds it compiled in the cache without tracing it.
    """
    from torch._inductor import CompiledArtifact, config, standalone_compile
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    tensors = tensors_of(module)
    options = options_for(tensors[0].device)
    saved = Path(cache_dir(), "frugan", identity) if identity else None
    compiled, constants = None, []
    if saved and saved.exists():
        with suppress(Exception), config.patch(options):  # A damaged entry is made again.
            constants = torch.load(saved.with_suffix(".constants"), weights_only=True)
            compiled = CompiledArtifact.load(path=str(saved))
    if compiled is None:
        constants = _take_constants(graph := traced(module, example))
        with torch.no_grad():
            compiled = standalone_compile(
                graph,
                [*constants, *tensors, *example],
                dynamic_shapes="from_example_inputs",
                options={"config_patches": options},
            )
        if saved:
            with suppress(OSError, RuntimeError, UserError):  # The disk may be full, or the cache turned off.
                saved.parent.mkdir(exist_ok=True)
                with atomic_path(saved.with_suffix(".constants")) as partial:
                    torch.save(constants, partial)
                compiled.save(path=str(saved))

    @torch.no_grad()
    def call(*inputs: Tensor) -> Sequence[Tensor]:
        return compiled(*constants, *tensors, *inputs)

    return call


def _take_constants(module: GraphModule) -> list[Tensor]:
    """They become the graph's first inputs. A saved artifact would expect them there, but not hold them."""
    graph, constants = module.graph, []
    first_input = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        constants.append(getattr(module, node.target))
        with graph.inserting_before(first_input):
            taken = graph.placeholder(f"constant{len(constants)}")
        taken.meta["val"] = first_input.meta["val"].fake_mode.from_tensor(constants[-1], static_shapes=True)
        node.replace_all_uses_with(taken)
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.lift_fresh_copy.default):
        node.target = torch.ops.aten.clone.default
    for name, _ in list(module.named_buffers(remove_duplicate=False)):
        delattr(module, name)
    module.recompile()
    return constants


def tensors_of(module: nn.Module) -> list[Tensor]:
    return [tensor.detach() for tensor in (*module.parameters(), *module.buffers())]


def traced(module: nn.Module, example: Sequence[Tensor]) -> GraphModule:
    """It takes `tensors_of(module)`, and then the inputs."""
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]

    def flat(*inputs: Tensor) -> Sequence[Tensor]:
        swapped = dict(zip(names, inputs, strict=False))
        return torch.func.functional_call(module, swapped, inputs[len(names) :])

    graph = make_fx(flat, cpu_conv.DECOMPOSITIONS, tracing_mode="fake")(*tensors_of(module), *example)
    graph.graph.eliminate_dead_code()
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])  # Autograd leaves hundreds, and each costs compile time.
        graph.graph.erase_node(node)
    graph.recompile()
    return graph


def options_for(device: torch.device) -> dict[str, Any]:
    # The thread count is built into the CPU's kernels, so it must be part of their key in the cache.
    own = GPU_OPTIONS if device.type == "cuda" else CPU_OPTIONS | {"cpp.threads": torch.get_num_threads()}
    return INDUCTOR_OPTIONS | own
