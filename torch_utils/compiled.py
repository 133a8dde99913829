"""Compile a module whose forward pass takes gradients itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from torch_utils.ops import cpu_conv

INDUCTOR_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # Eager's random stream, so that the two can be compared number for number.
}
CPU_OPTIONS = {
    "size_asserts": False,  # Shapes never change. A GPU keeps them, since a graph's replay skips them anyway.
    "cpp.enable_floating_point_contract_flag": "fast",  # Fused multiply-adds, as in PyTorch's own kernels.
}
# Tuning while compiling feeds the kernels random numbers, from which they would compute wild indices.
GPU_OPTIONS = {"triton.autotune_at_compile_time": False}


def compile_module(module: nn.Module, example: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """A function that does what `module(*inputs)` does, for inputs like `example`.

    `torch.compile` cannot differentiate a compiled backward pass, which R1 and path length need. So
    the forward and backward passes are traced into one flat graph, which is compiled as inference.
    The module's tensors are inputs of that graph: update them in place, and never replace them.
    """
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    tensors = [tensor.detach() for tensor in state.values()]

    def flat(*inputs: Tensor) -> Sequence[Tensor]:
        swapped = dict(zip(state, inputs, strict=False))
        return torch.func.functional_call(module, swapped, inputs[len(state) :])

    graph = make_fx(flat, cpu_conv.DECOMPOSITIONS, tracing_mode="fake")(*tensors, *example)
    graph.graph.eliminate_dead_code()
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])  # Autograd leaves hundreds, and each costs compile time.
        graph.graph.erase_node(node)
    graph.recompile()

    from torch._inductor import standalone_compile

    # The thread count is built into the CPU's kernels, so it must be part of their key in the cache.
    own = GPU_OPTIONS if tensors[0].is_cuda else CPU_OPTIONS | {"cpp.threads": torch.get_num_threads()}
    with torch.no_grad():
        compiled = standalone_compile(
            graph,
            [*tensors, *example],
            dynamic_shapes="from_example_inputs",
            options={"config_patches": INDUCTOR_OPTIONS | own},
        )

    @torch.no_grad()
    def call(*inputs: Tensor) -> Sequence[Tensor]:
        return compiled(*tensors, *inputs)

    return call
