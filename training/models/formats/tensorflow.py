"""The TensorFlow pickles of StyleGAN2, of StyleGAN2-ADA and of their forks.

Forks add and rename settings, so the architecture is read from the variables wherever they show it.
"""

import re
from typing import Any

import torch
from torch import Tensor

from training.models.formats import nvidia
from training.models.formats.records import Blueprint, Record, Refused, array, require_stored
from training.models.rebuilding import MAX_TENSORS, require_small

ORIGINS = ("dnnlib.tflib.network.Network", "tfutil.Network")
SCOPE = re.compile(r"(?:synthesis/)?(\d{1,5})x(\d{1,5})/")
G_LAYERS = {"Conv": "conv1", "Conv0_up": "conv0", "Conv1": "conv1", "ToRGB": "torgb", "Skip": "skip"}
D_LAYERS = {
    "FromRGB": "fromrgb",
    "Conv0": "conv0",
    "Conv1_down": "conv1",
    "Skip": "skip",
    "Conv": "conv",
    "Dense0": "fc",
}
LEAVES = {"mod_weight": "affine.weight", "mod_bias": "affine.bias"}


def generator(network: Record, file_size: int) -> Blueprint:
    variables, settings = _variables(network, file_size), _settings(network)
    if not any(name.endswith("/Conv/mod_weight") for name in variables) or "synthesis/lod" in variables:
        raise Refused(
            "is a TensorFlow pickle of a progressively grown model (ProGAN, StyleGAN, or StyleGAN2's "
            "configs A to D), which Frugan cannot run; use the code that trained it"
        )
    if not settings.get("normalize_latents", True):
        raise ValueError("its latents are not normalised")
    blocks = _blocks(variables)
    tensors, last = {}, 4 << len(blocks) - 1
    for name, value in variables.items():
        if found := re.fullmatch(r"synthesis/noise(\d{1,2})", name):
            level, second = divmod(int(found[1]) + 1, 2)
            tensors[f"synthesis.b{4 << level}.conv{second}.noise_const"] = value[0, 0]
        elif found := SCOPE.match(name):
            layer, _, leaf = name[found.end() :].partition("/")
            block = f"synthesis.b{blocks[found[0]]}"
            if layer == "Const":
                tensors[f"{block}.const"] = value[0]
            else:
                # TensorFlow's upsampling kernels are mirrored, and its styles are offsets from 1.
                value = value.flip(0, 1) if value.ndim == 4 and layer in ("Conv0_up", "Skip") else value
                key = f"{block}.{G_LAYERS.get(layer, layer)}.{LEAVES.get(leaf, leaf)}"
                tensors[key] = value + 1 if leaf == "mod_bias" else _transposed(value)
        elif name != "lod":
            key = name.replace("dlatent_avg", "mapping/w_avg").replace("Dense", "fc")
            tensors[re.sub("Label(Embed|Concat)", "embed", key).replace("/", ".")] = _transposed(value)

    mapping, embedding = _mapping(tensors, settings, 0.01), tensors.get("mapping.embed.weight")
    embedded, c_dim = (0, 0) if embedding is None else embedding.shape
    if embedding is not None and "mapping/LabelConcat/weight" in variables:  # Before StyleGAN2-ADA.
        # Only its source shows that DiffAugment's fork gives the embedding the mapping's learning rate.
        if "tf.one_hot(labels_in" in network.state["components"]["mapping"].state["build_module_src"]:
            embedding = embedding * mapping["lr_multiplier"]
        tensors |= {
            "mapping.embed.weight": embedding * c_dim**0.5,
            "mapping.embed.bias": torch.zeros(embedded),
        }
        mapping["normalize_together"] = True
    has_noise = "synthesis.b4.conv1.noise_strength" in tensors
    arguments = _picture(blocks) | {
        "z_dim": tensors["mapping.fc0.weight"].shape[1] - embedded,
        "c_dim": c_dim,
        "w_dim": len(tensors["mapping.w_avg"]),
        "img_channels": len(tensors[f"synthesis.b{last}.torgb.bias"]),
        "mapping_kwargs": mapping | {"activation": settings.get("mapping_nonlinearity", "lrelu")},
        "synthesis_kwargs": _numerics(settings)
        | _layers(settings)
        | nvidia.widths([len(tensors[f"synthesis.b{size}.conv1.bias"]) for size in blocks.values()])
        | {"architecture": _architecture(tensors, "synthesis.b4.torgb.bias"), "use_noise": has_noise},
    }
    tensors = {key: x for key, x in tensors.items() if has_noise or not key.endswith("noise_const")}
    return Blueprint(nvidia.G_KIND, arguments, tensors)


def discriminator(network: Record, file_size: int) -> Blueprint:
    variables, settings = _variables(network, file_size), _settings(network)
    blocks, tensors = _blocks(variables), {}
    for name, value in variables.items():
        if found := SCOPE.match(name):
            layer, _, leaf = name[found.end() :].partition("/")
            key = f"b{blocks[found[0]]}.{D_LAYERS.get(layer, layer)}.{leaf}"
        else:
            key = name.replace("Output", "b4.out").replace("LabelEmbed", "mapping.embed")
            key = key.replace("Mapping", "mapping.fc").replace("/", ".")
        tensors[key] = _transposed(value)
    outputs = len(tensors["b4.out.bias"])
    if outputs > 1 and "mapping.embed.weight" not in tensors:
        # One logit for each class is a projection onto the label itself.
        require_stored({"identity": torch.empty(outputs, outputs, device="meta")}, file_size)
        tensors |= {"mapping.embed.weight": torch.eye(outputs), "mapping.embed.bias": torch.zeros(outputs)}
    channels = [
        len(tensors["b4.conv.bias"]),
        *(len(tensors[f"b{n}.conv0.bias"]) for n in [*blocks.values()][1:]),
    ]
    activation, c_dim = {"activation": _layers(settings)["activation"]}, 0
    if "mapping.embed.weight" in tensors:
        c_dim = tensors["mapping.embed.weight"].shape[1]
    arguments = _picture(blocks) | _numerics(settings) | nvidia.widths(channels)
    arguments.update(
        c_dim=c_dim,
        cmap_dim=outputs if c_dim else None,
        img_channels=tensors[f"b{max(blocks.values())}.fromrgb.weight"].shape[1],
        architecture=_architecture(tensors, "b4.fromrgb.bias"),
        block_kwargs=_layers(settings),
        mapping_kwargs=_mapping(tensors, settings, 0.1) | activation,
        epilogue_kwargs=activation
        | {
            "mbstd_group_size": settings.get("mbstd_group_size", 4 if network.state["version"] < 5 else None),
            "mbstd_num_channels": tensors["b4.conv.weight"].shape[1] - channels[0],
        },
    )
    return Blueprint(nvidia.D_KIND, arguments, tensors)


def _variables(network: Record, file_size: int) -> dict[str, Tensor]:
    scopes = {"": network} | {f"{name}/": part for name, part in network.state.get("components", {}).items()}
    if len(scopes) > 10 or any(len(part.state["variables"]) > MAX_TENSORS for part in scopes.values()):
        raise ValueError("it has too many variables")
    variables = {
        scope + name: array(value)
        for scope, part in scopes.items()
        for name, value in part.state["variables"]
    }
    require_stored(variables, file_size)
    return variables


def _settings(network: Record) -> dict[str, Any]:
    """Those that are plain values. A fork's own may be anything."""
    settings = network.state["static_kwargs"]
    return {name: value for name, value in settings.items() if not isinstance(value, Record | dict)}


def _blocks(variables: dict[str, Tensor]) -> dict[str, int]:
    """For each scope, coarsest first, the side that it would have in a square network."""
    scopes = {found[0]: int(found[1]) for name in variables if (found := SCOPE.match(name))}
    require_small([*scopes])
    return {scope: 4 << level for level, scope in enumerate(sorted(scopes, key=scopes.__getitem__))}


def _picture(blocks: dict[str, int]) -> dict[str, Any]:
    scope, side = [*blocks.items()][-1]
    height, width = map(int, SCOPE.findall(scope)[0])
    return {"img_resolution": side} | ({} if height == width == side else {"img_size": [width, height]})


def _transposed(value: Tensor) -> Tensor:
    """TensorFlow puts a weight's outputs last."""
    return value.permute(3, 2, 0, 1) if value.ndim == 4 else value.T if value.ndim == 2 else value


def _architecture(tensors: dict[str, Tensor], coarsest_image_layer: str) -> str:
    if any(".skip." in key for key in tensors):
        return "resnet"
    return "skip" if coarsest_image_layer in tensors else "orig"


def _mapping(tensors: dict[str, Tensor], settings: dict[str, Any], rate: float) -> dict[str, Any]:
    layers = sum(bool(re.fullmatch(r"mapping\.fc\d+\.bias", key)) for key in tensors)
    sizes = {"layer_features": "mapping.fc0.weight", "embed_features": "mapping.embed.weight"}
    return {"num_layers": layers, "lr_multiplier": settings.get("mapping_lrmul", rate)} | {
        name: len(tensors[key]) for name, key in sizes.items() if key in tensors
    }


def _numerics(settings: dict[str, Any]) -> dict[str, Any]:
    return {"num_fp16_res": settings.get("num_fp16_res", 0), "conv_clamp": settings.get("conv_clamp")}


def _layers(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "activation": settings.get("nonlinearity", "lrelu"),
        "resample_filter": settings.get("resample_kernel", [1, 3, 3, 1]) or [1, 1],
    }
