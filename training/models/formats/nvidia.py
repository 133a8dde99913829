"""StyleGAN2 as stylegan2-ada-pytorch, stylegan3 and the code bases that grew from them pickle it."""

import inspect
from typing import Any

from training.models.formats.records import Blueprint, Record, Refused
from training.models.rebuilding import require_small
from training.networks import stylegan2

G_KIND, D_KIND = "stylegan2.Generator", "stylegan2.Discriminator"
#: They steer training or speed, and no picture depends on them.
MAPPING_HINTS, SYNTHESIS_HINTS = ("freeze_layers", "freeze_embed"), ("fused_modconv_default",)


def generator(module: Record) -> Blueprint:
    """stylegan3 passes the synthesis network's arguments loose, and has other defaults."""
    if "synthesis.input.freqs" in (tensors := module.tensors()):
        raise Refused("is a StyleGAN3 model, which Frugan cannot run; use stylegan3's own gen_images.py")
    arguments, own = (
        _arguments(module, stylegan2.Generator),
        inspect.signature(stylegan2.Generator).parameters,
    )
    loose = {name: arguments.pop(name) for name in arguments.keys() - own.keys()}
    synthesis = _precision(module.child("synthesis")) | loose | dict(arguments.get("synthesis_kwargs") or {})
    mapping = {"w_avg_beta": module.child("mapping").state["w_avg_beta"]} | (
        arguments.get("mapping_kwargs") or {}
    )
    arguments.update(
        mapping_kwargs=_without(mapping, MAPPING_HINTS), synthesis_kwargs=_without(synthesis, SYNTHESIS_HINTS)
    )
    return Blueprint(G_KIND, arguments, tensors)


def discriminator(module: Record) -> Blueprint:
    """Diffusion-GAN's takes the timestep after the label, as Frugan's does, and counts it in `c_dim`."""
    tensors, arguments = module.tensors(), _precision(module) | _arguments(module, stylegan2.Discriminator)
    if "t_dim" in module.state:
        arguments = _without(arguments, ("t_dim",)) | {"c_dim": module.state["c_dim"]}
    arguments["mapping_kwargs"] = _without(arguments.get("mapping_kwargs") or {}, MAPPING_HINTS)
    return Blueprint(D_KIND, arguments, tensors)


def _arguments(module: Record, network_class: type) -> dict[str, Any]:
    require_small([module.state["_init_args"], module.state["_init_kwargs"]])
    positional = zip(inspect.signature(network_class).parameters, module.state["_init_args"], strict=False)
    return dict(positional, **module.state["_init_kwargs"])


def _without(arguments: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}


def _precision(network: Record) -> dict[str, Any]:
    """The repositories' defaults differ here, so these are read from the blocks as they were built."""
    require_small(sizes := network.state["block_resolutions"])
    blocks = [network.child(f"b{size}") for size in sizes]
    return {
        "conv_clamp": blocks[0].child("conv1").state["conv_clamp"],
        "num_fp16_res": sum(bool(block.state["use_fp16"]) for block in blocks),
    }


def widths(channels: list[int]) -> dict[str, int]:
    """The two arguments that give these channels at 4, 8, … px, for files that do not state them."""
    return {
        "channel_max": channels[0],
        "channel_base": max(n * 4 << level for level, n in enumerate(channels)),
    }
