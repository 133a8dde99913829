"""The `.pt` checkpoints of rosinality/stylegan2-pytorch, read and written through one table of names."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dnnlib import UserError, outputs
from training.models.formats import nvidia
from training.models.formats.records import Blueprint, fixed_noise
from training.networks import stylegan2

KEYS = {"G": "g", "D": "d", "G_ema": "g_ema"}
G_SIGN, D_SIGN = "input.input", "final_linear.0.weight"
WIDEST, CHANNEL_BASES = 512, {16384: 1, 32768: 2}  # And their `channel_multiplier`.
MOST_LEVELS = 12
MEAN_SAMPLES = 10_000
RATE, LAZY_INTERVALS = 0.002, {"g": 4, "d": 16}


def generator(theirs: Mapping[str, Tensor], mean: Tensor | None) -> Blueprint:
    levels = _count(theirs, "to_rgbs.{}.bias", MOST_LEVELS) + 1
    layers = _count(theirs, "style.{}.bias", 100, first=1)
    names, tensors = _generator_names(levels, layers), dict[str, Tensor]()
    for ours, name in names.items():
        if name.startswith("noises.") and name not in theirs:  # The earliest checkpoints have none.
            side = int(ours.split(".")[1].removeprefix("b"))
            tensors[ours] = fixed_noise((side, side), len(tensors))
        else:
            tensors[ours] = _squeezed(ours, theirs[name])
    _require_no_more(theirs, names)
    w_dim, z_dim = tensors[f"mapping.fc{layers - 1}.weight"].shape[0], tensors["mapping.fc0.weight"].shape[1]
    channels = [len(tensors[f"synthesis.b{4 << level}.conv1.bias"]) for level in range(levels)]
    arguments = {
        "z_dim": z_dim,
        "c_dim": 0,
        "w_dim": w_dim,
        "img_resolution": 2 << levels,
        "img_channels": len(tensors["synthesis.b4.torgb.bias"]),
        "mapping_kwargs": {"num_layers": layers},
        "synthesis_kwargs": nvidia.widths(channels),
    }
    tensors["mapping.w_avg"] = torch.full((w_dim,), torch.nan) if mean is None else mean.flatten()
    return Blueprint(nvidia.G_KIND, arguments, tensors)


@torch.no_grad()
def complete(G: Any) -> None:
    """That code samples the mean of W whenever it truncates, and does not store it."""
    if G.mapping.w_avg.isnan().all():
        draws = (
            G.mapping(fixed_noise((MEAN_SAMPLES // 10, G.z_dim), part), None)[:, 0] for part in range(10)
        )
        G.mapping.w_avg.copy_(torch.stack([w.mean(0) for w in draws]).mean(0))


def discriminator(theirs: Mapping[str, Tensor]) -> Blueprint:
    levels = _count(theirs, "convs.{}.skip.1.weight", MOST_LEVELS, first=1) + 1
    _require_no_more(theirs, names := _discriminator_names(levels))
    tensors = {ours: theirs[name] for ours, name in names.items()}
    finer = (len(tensors[f"b{4 << level}.conv0.bias"]) for level in range(1, levels))
    arguments = nvidia.widths([len(tensors["b4.conv.bias"]), *finer]) | {
        "c_dim": 0,
        "img_resolution": 2 << levels,
        "img_channels": theirs["convs.0.0.weight"].shape[1],
    }
    return Blueprint(nvidia.D_KIND, arguments, tensors)


def write(networks: Mapping[str, Any], path: Path) -> None:
    """With new optimisers, without which their `train.py` would not start from it."""
    content: dict[str, Any] = {"latent_avg": networks["G_ema"].mapping.w_avg}
    for name, key in KEYS.items():
        if name in networks:
            content[key] = (_their_discriminator if name == "D" else _their_generator)(networks[name])
    for key, interval in LAZY_INTERVALS.items():
        trained = [name for name in content.get(key, ()) if not name.startswith("noises.")]
        weights = [nn.Parameter(torch.zeros(())) for name in trained if not name.endswith(".kernel")]
        if weights:
            share = interval / (interval + 1)
            content[f"{key}_optim"] = torch.optim.Adam(weights, RATE * share, (0.0, 0.99**share)).state_dict()
    with path.open("w+b") as file:
        torch.save(content, file)
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = bytes(outputs.Mark("export"))


def channel_multiplier(G: Any) -> int:
    """Refuses a generator that their fixed layers cannot hold."""
    channels = {
        size: len(getattr(G.synthesis, f"b{size}").conv1.bias) for size in G.synthesis.block_resolutions
    }
    fitting = [
        n
        for base, n in CHANNEL_BASES.items()
        if channels == stylegan2.channel_widths(G.img_resolution, base, WIDEST)
    ]
    needs = {
        "no labels": not G.c_dim,
        "square RGB pictures of a power of two": G.img_channels == 3 and not G.img_size,
        f"--cmax={WIDEST}, and a --cbase of {' or '.join(map(str, CHANNEL_BASES))}": bool(fitting),
        "z and w of one size": G.z_dim == G.w_dim,
        "the skip architecture, with noise": G.synthesis.b4.architecture == "skip"
        and G.synthesis.b4.conv1.use_noise,
    }
    if missing := [need for need, met in needs.items() if not met]:
        raise UserError(f"rosinality's StyleGAN2 needs {missing[0]}; export this model as .pkl or .onnx")
    return fitting[-1]


def _generator_names(levels: int, layers: int) -> dict[str, str]:
    names = {"synthesis.b4.const": G_SIGN}
    for leaf in ("weight", "bias"):
        names |= {f"mapping.fc{index}.{leaf}": f"style.{index + 1}.{leaf}" for index in range(layers)}
    modulated = {"weight": "conv.weight"} | {
        f"affine.{leaf}": f"conv.modulation.{leaf}" for leaf in ("weight", "bias")
    }
    styled = modulated | {"noise_strength": "noise.weight", "bias": "activate.bias"}
    for index in range(2 * levels - 1):
        level, second = divmod(index + 1, 2)
        ours, theirs = f"synthesis.b{4 << level}.conv{second}", f"convs.{index - 1}" if index else "conv1"
        names |= {f"{ours}.{leaf}": f"{theirs}.{name}" for leaf, name in styled.items()}
        names[f"{ours}.noise_const"] = f"noises.noise_{index}"
    for level in range(levels):
        ours, theirs = f"synthesis.b{4 << level}.torgb", f"to_rgbs.{level - 1}" if level else "to_rgb1"
        names |= {
            f"{ours}.{leaf}": f"{theirs}.{name}" for leaf, name in (modulated | {"bias": "bias"}).items()
        }
    return names


def _discriminator_names(levels: int) -> dict[str, str]:
    """Their layers are sequences: perhaps a blur, then the convolution, then the bias with its activation."""
    convolutions = {f"b{2 << levels}.fromrgb": ("convs.0", 0), "b4.conv": ("final_conv", 0)}
    names = {}
    for index in range(1, levels):
        ours, theirs = f"b{4 << levels - index}", f"convs.{index}"
        convolutions |= {f"{ours}.conv0": (f"{theirs}.conv1", 0), f"{ours}.conv1": (f"{theirs}.conv2", 1)}
        names[f"{ours}.skip.weight"] = f"{theirs}.skip.1.weight"
    for ours, (theirs, place) in convolutions.items():
        names |= {f"{ours}.weight": f"{theirs}.{place}.weight", f"{ours}.bias": f"{theirs}.{place + 1}.bias"}
    for leaf in ("weight", "bias"):
        names |= {f"b4.fc.{leaf}": f"final_linear.0.{leaf}", f"b4.out.{leaf}": f"final_linear.1.{leaf}"}
    return names


def _their_generator(G: Any) -> dict[str, Tensor]:
    levels, state, theirs = len(G.synthesis.block_resolutions), G.state_dict(), {}
    for ours, name in _generator_names(levels, G.mapping.num_layers).items():
        value = state[ours].reshape(-1, 1, 1) if ours.endswith("torgb.bias") else state[ours]
        theirs[name] = value[(None,) * _extra_axes(ours)]
    for level in range(levels - 1):
        theirs[f"convs.{2 * level}.conv.blur.kernel"] = 4 * _blur()
        theirs[f"to_rgbs.{level}.upsample.kernel"] = 4 * _blur()
    return theirs


def _their_discriminator(D: Any) -> dict[str, Tensor]:
    levels, state = len(D.block_resolutions) + 1, D.state_dict()
    theirs = {name: state[ours] for ours, name in _discriminator_names(levels).items()}
    layers = (f"convs.{index}.{layer}" for index in range(1, levels) for layer in ("conv2", "skip"))
    return theirs | {f"{layer}.0.kernel": _blur() for layer in layers}


def _extra_axes(ours: str) -> int:
    """How many axes of length 1 their tensor starts with."""
    if ours.endswith("noise_const"):
        return 2
    modulated = ours.endswith(".weight") and ours.startswith("synthesis.") and ".affine." not in ours
    return int(modulated or ours.endswith((".const", "noise_strength", "torgb.bias")))


def _squeezed(ours: str, value: Tensor) -> Tensor:
    return value.flatten() if ours.endswith("torgb.bias") else value[(0,) * _extra_axes(ours)]


def _blur() -> Tensor:
    taps = torch.tensor(stylegan2.LOW_PASS) / sum(stylegan2.LOW_PASS)
    return taps.outer(taps)


def _count(theirs: Mapping[str, Tensor], pattern: str, most: int, first: int = 0) -> int:
    return next((n for n in range(most) if pattern.format(first + n) not in theirs), most)


def _require_no_more(theirs: Mapping[str, Tensor], names: Mapping[str, str]) -> None:
    for name in sorted(theirs.keys() - set(names.values())):
        blur = theirs[name]
        if not (
            name.endswith(".kernel")
            and blur.shape == (4, 4)
            and (blur / blur.sum()).float().allclose(_blur())
        ):
            raise ValueError(f"it has a layer of its own, {name[:100]}")
