"""Turning a trained convolutional network into a fixed function that an optimiser cannot see."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, pad_same
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from torch_utils.ops.frozen_layers import halving_depthwise, relu6_

# Exact types: a subclass may standardise its weights, or do anything else that folding would break.
CONVOLUTIONS = (nn.Conv2d, Conv2dSame)
NORMS = (nn.BatchNorm2d, BatchNormAct2d)


class HalvingDepthwise(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.register_buffer("weight", conv.weight)
        self.register_buffer("bias", conv.bias)
        self.padding, self.pads_as_tensorflow = conv.padding[0], isinstance(conv, Conv2dSame)

    @staticmethod
    def suits(conv: Any) -> bool:
        return (
            type(conv) in CONVOLUTIONS
            and conv.groups == conv.in_channels == conv.out_channels
            and (conv.stride, conv.dilation, conv.padding_mode) == ((2, 2), (1, 1), "zeros")
            and len({*conv.kernel_size}) == len({*conv.padding}) == 1
        )

    def forward(self, x: Tensor) -> Tensor:
        x = pad_same(x, [*self.weight.shape[2:]], [2, 2]) if self.pads_as_tensorflow else x
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return halving_depthwise(x, self.weight.to(x.dtype), bias, self.padding)


class Clamp(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return relu6_(x)


def freeze(network: nn.Module, example: Tensor) -> list[Tensor]:
    """Fold BatchNorm into the convolutions and make all parameters channels-last buffers, in place.

    The network must return a list of tensors. Its result for `example` is passed on.
    """
    outputs, pairs = _foldable_pairs(network.eval(), example)
    for conv, norm_name in pairs:
        norm: Any = network.get_submodule(norm_name)
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        network.set_submodule(norm_name, norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            layout = torch.channels_last if parameter.ndim == 4 else torch.contiguous_format
            delattr(module, name)
            module.register_buffer(name, parameter.detach().contiguous(memory_format=layout))
    for name, module in list(network.named_modules()):
        if HalvingDepthwise.suits(module):
            network.set_submodule(name, HalvingDepthwise(module))
        elif type(module) is nn.ReLU6 and module.inplace:
            network.set_submodule(name, Clamp())
    network.eval()
    return [output.detach() for output in outputs]


def _foldable_pairs(network: nn.Module, example: Tensor) -> tuple[list[Tensor], list[tuple[nn.Conv2d, str]]]:
    """Convolutions whose output only a BatchNorm reads, and its name.

    The autograd graph of one pass shows this for any architecture, whatever its layers are called.
    """
    nodes: dict[nn.Module, list[Any]] = {}  # At each call: what a convolution made, or a BatchNorm read.

    def note(module: nn.Module, tensor: Tensor) -> None:
        nodes.setdefault(module, []).append(tensor.grad_fn)

    hooks = []
    for module in network.modules():
        if type(module) in CONVOLUTIONS:
            hooks.append(module.register_forward_hook(lambda conv, _, output: note(conv, output)))
        elif type(module) in NORMS:
            hooks.append(module.register_forward_pre_hook(lambda norm, inputs: note(norm, inputs[0])))
    with torch.enable_grad():
        outputs = network(example)
    for hook in hooks:
        hook.remove()

    readers = _count_readers(output.grad_fn for output in outputs)
    only_node = {module: calls[0] for module, calls in nodes.items() if len(calls) == 1}
    makers = {n: conv for conv, n in only_node.items() if isinstance(conv, nn.Conv2d) and readers[n] == 1}
    return outputs, [
        (makers[only_node[module]], name)
        for name, module in network.named_modules()
        if type(module) in NORMS and only_node.get(module) in makers
    ]


def _count_readers(roots: Iterable[Any]) -> Counter[Any]:
    """How often each node of an autograd graph is used, being a root included."""
    readers: Counter[Any] = Counter()
    pending = list(roots)
    while pending:
        node = pending.pop()
        readers[node] += 1
        if node is not None and readers[node] == 1:
            pending.extend(source for source, _ in node.next_functions)
    return readers
