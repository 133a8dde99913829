"""The frozen network through which `--cfg=quick` looks at images: EfficientNet-Lite0, down to 1/16 size."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training.networks.backbone import prefetch_features, read_weights
from training.networks.freezing import freeze

STAGES = 5


class Stages(nn.ModuleList):
    def forward(self, x: Tensor) -> list[Tensor]:
        return list(accumulate(self, lambda x, stage: stage(x), initial=x))[1:]


class FrozenConv(nn.Module):
    """It computes in the type of its input."""

    weight: Tensor
    bias: Tensor

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.register_buffer("weight", conv.weight)
        self.register_buffer("bias", conv.bias)
        self.stride, self.groups = conv.stride[0], conv.groups

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        return F.conv2d(x, weight, bias, self.stride, weight.shape[2] // 2, groups=self.groups)


class Features(nn.Module):
    """Its weights are random until `load` or `load_state_dict` replaces them."""

    input_scale: Tensor
    input_shift: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        if name not in timm.list_models("efficientnet_lite*", include_tags=True):  # It may come from a file.
            raise ValueError(f"{name!r} is no EfficientNet-Lite")
        model: Any = timm.create_model(name)
        mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        self.register_buffer("input_scale", 0.5 / std)
        self.register_buffer("input_shift", (0.5 - mean) / std)
        self.stages, self.widths = _frozen(model)

    def load(self, weights: str | Path | None) -> None:
        with torch.random.fork_rng(devices=[]):  # Building a model draws weights, which are thrown away.
            state = read_weights(self.name, Path(weights or prefetch_features(self.name)))
            model = timm.create_model(self.name)
        model.load_state_dict(state)
        self.stages.load_state_dict(_frozen(model)[0].state_dict())

    def forward(self, img: Tensor, taps: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        x = torch.addcmul(self.input_shift, img, self.input_scale)  # This also repeats a grey channel.
        maps = self.stages(x.to(dtype, memory_format=torch.channels_last))
        return [maps[tap] for tap in taps]


def _frozen(model: Any) -> tuple[Stages, list[int]]:
    stages = Stages([nn.Sequential(model.conv_stem, model.bn1, model.blocks[0]), *model.blocks[1:STAGES]])
    maps = freeze(stages, torch.zeros(1, 3, 32, 32))
    for name, module in list(stages.named_modules()):
        if isinstance(module, nn.Conv2d):
            stages.set_submodule(name, FrozenConv(module))
    return stages, [x.shape[1] for x in maps]
