"""FastGAN and its projected discriminator, as Projected GAN, Diffusion-GAN and DANI pickle them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dnnlib.sizes import Size
from training.models.formats.records import Blueprint, Record, fixed_noise, require_stored
from training.networks import fastgan, spectral

G_ORIGIN, D_ORIGIN = (
    "pg_modules.networks_fastgan.Generator",
    "pg_modules.discriminator.ProjectedDiscriminator",
)
FEATURES = "tf_efficientnet_lite0"
SCALES = 4
Tensors = dict[str, Tensor]


def generator(module: Record, file_size: int) -> Blueprint:
    require_stored(theirs := module.child("synthesis").tensors(), file_size)
    resolution, labelled = module.state["img_resolution"], "embed.weight" in theirs
    if resolution not in fastgan.RESOLUTIONS:
        raise ValueError("its resolution is no power of two from 32 to 1024")
    lite = not any(key in theirs for key in ("feat_8.6.weight", "feat_8.noise.weight"))
    # A transposed convolution's weight has its inputs first.
    stem = theirs | {"init.init.0.weight_orig": theirs["init.init.0.weight_orig"].transpose(0, 1)}
    tensors = _spectral(stem, "init.init.0", "stem.conv") | _norm(theirs, "init.init.1", "stem.norm")
    for size in (size for size in fastgan.WIDTHS if 4 < size <= resolution):
        tensors |= _block(theirs, size, lite, labelled)
        if size in fastgan.GATE_SOURCES:
            for place, layer in ((1, "squeeze"), (3, "excite")):
                gate = _spectral(theirs, f"se_{size}.main.{place}", name := f"gates.{size}.{layer}")
                tensors |= gate | {f"{name}.weight": gate[f"{name}.weight"].flatten(1)}
    tensors |= _spectral(theirs, "to_big", "to_image") | {"image_bias": theirs["to_big.bias"]}
    c_dim = module.state["c_dim"] if labelled else 0
    if labelled:  # It has 1,000 rows, however many classes there are.
        tensors["embedding"] = theirs["embed.weight"][:c_dim]
    doubled_width, _, _, z_dim = tensors["stem.conv.weight"].shape
    arguments = {
        "c_dim": c_dim,
        "img_resolution": resolution,
        "img_channels": len(tensors["image_bias"]),
        "z_dim": z_dim,
        "lite": lite,
        "channel_base": spectral.REFERENCE_CHANNEL_BASE * doubled_width // (2 * fastgan.WIDTHS[4]),
    }
    return Blueprint("fastgan.Generator", arguments, tensors)


def discriminator(module: Record, G: Record, file_size: int) -> Blueprint:
    """It does not know its pictures' size or their classes, but G does."""
    require_stored(theirs := module.tensors(), file_size)
    if any("depthwise" in key for key in theirs):
        raise ValueError("it has separable convolutions, which Frugan's lacks")
    labelled = "discriminator.mini_discs.0.embed.weight" in theirs
    c_dim, tensors = G.state["c_dim"] if labelled else 0, _backbone(theirs)
    for level in range(SCALES):
        ccm, csm = (f"feature_network.scratch.layer{level}_{part}" for part in ("ccm", "csm.out_conv"))
        first, second = (theirs[f"{layer}.weight"].flatten(1) for layer in (ccm, csm))
        if max(*first.shape, *second.shape) > 2048:
            raise ValueError("its projections are too wide")
        tensors[f"mixers.{level}.tap_weight"] = second @ first
        tensors[f"mixers.{level}.coarser_weight"] = second
        tensors[f"mixers.{level}.bias"] = second @ theirs[f"{ccm}.bias"] + theirs[f"{csm}.bias"]
        tensors |= _scale(theirs, level, c_dim)
    arguments: dict[str, Any] = {name: G.state[name] for name in ("img_resolution", "img_channels")}
    enlarged = 224 if module.state["interp224"] else 1
    arguments.update(c_dim=c_dim, features=FEATURES, min_resolution=enlarged)
    return Blueprint("projected.Discriminator", arguments, tensors)


def _block(theirs: Tensors, size: int, lite: bool, labelled: bool) -> Tensors:
    source, block, tensors = f"feat_{size}", f"blocks.{size}", Tensors()
    if labelled:
        stages = [("conv", "bn")] if lite else [("conv1", "bn1"), ("conv2", "bn2")]
    else:
        stages = [("1", "2")] if lite else [("1", "3"), ("5", "7")]
    for index, (conv, norm) in enumerate(stages):
        stage = f"{block}.stages.{index}"
        tensors |= _spectral(theirs, f"{source}.{conv}", f"{stage}.conv")
        if labelled:
            for part in ("gain", "bias"):
                tensors |= _spectral(theirs, f"{source}.{norm}.{part}", f"{stage}.class_{part}")
                tensors[f"{stage}.class_{part}.bias"] = theirs[f"{source}.{norm}.{part}.bias"]
            for moment in ("mean", "var"):
                tensors[f"{stage}.norm.running_{moment}"] = theirs[f"{source}.{norm}.stored_{moment}"]
        else:
            tensors |= _norm(theirs, f"{source}.{norm}", f"{stage}.norm")
        if not lite:
            tensors[f"{stage}.noise_const"] = fixed_noise((size, size), size + index)
    if not lite:
        noises = ["noise"] if labelled else ["2", "6"]
        tensors[f"{block}.noise_strength"] = torch.cat([theirs[f"{source}.{n}.weight"] for n in noises])
    return tensors


def _scale(theirs: Tensors, level: int, c_dim: int) -> Tensors:
    source, scale, tensors = f"discriminator.mini_discs.{level}", f"scales.{level}", Tensors()
    for index in range(depth := SCALES - level):
        layer, block = f"{source}.main.{index}.main", f"{scale}.blocks.{index}"
        tensors |= _spectral(theirs, f"{layer}.0", f"{block}.0") | _norm(theirs, f"{layer}.1", f"{block}.1")
        # The convolution's bias only shifts what BatchNorm subtracts.
        tensors[f"{block}.1.running_mean"] = theirs[f"{layer}.1.running_mean"] - theirs[f"{layer}.0.bias"]
    if c_dim:
        tensors[f"{scale}.embedding"] = theirs[f"{source}.embed.weight"][:c_dim]
        tensors |= {f"{scale}.to_code.{n}": theirs[f"{source}.embed_proj.0.{n}"] for n in ("weight", "bias")}
    return tensors | _spectral(
        theirs, f"{source}.cls" if c_dim else f"{source}.main.{depth}", f"{scale}.to_logits"
    )


def _backbone(theirs: Tensors) -> Tensors:
    """Their four sequences hold timm's layers in order, with an activation between them or without."""
    from training.networks.backbone import Backbone  # Imports timm.

    prefix, state = "feature_network.pretrained.", {}
    parts = [key.removeprefix(prefix).split(".", 2) for key in theirs if key.startswith(prefix)]
    places = dict.fromkeys((sequence, index) for sequence, index, _ in parts)
    names = dict(zip(places, ["conv_stem", "bn1", *(f"blocks.{n}" for n in range(7))], strict=True))
    for sequence, index, rest in parts:
        state[f"{names[sequence, index]}.{rest}"] = theirs[f"{prefix}{sequence}.{index}.{rest}"]
    with torch.random.fork_rng(devices=[]):
        backbone = Backbone(FEATURES, Size(32, 32), state)
    return backbone.state_dict(prefix="backbone.")


def _spectral(theirs: Mapping[str, Tensor], source: str, layer: str) -> Tensors:
    """Frugan keeps a kernel's input channels last, and so the same in its right singular vector."""
    weight, v = theirs[f"{source}.weight_orig"], theirs[f"{source}.weight_v"]
    return {
        f"{layer}.weight": weight.movedim(1, -1),
        f"{layer}.u": theirs[f"{source}.weight_u"],
        f"{layer}.v": v.view(weight.shape[1:]).movedim(0, -1).flatten(),
    }


def _norm(theirs: Mapping[str, Tensor], source: str, layer: str) -> Tensors:
    leaves = ("weight", "bias", "running_mean", "running_var")
    return {f"{layer}.{leaf}": theirs[f"{source}.{leaf}"] for leaf in leaves}
