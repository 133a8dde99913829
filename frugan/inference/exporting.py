"""What `export.py` does: write a file, run it, and keep it only if it gives the original's pictures."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dnnlib import EasyDict, UserError, extras, outputs
from frugan.inference import files
from frugan.inference.onnx_writer import FixedGenerator, run_onnx, write_onnx
from frugan.inference.renderer import check_style_options, latents
from torch_utils.abilities import require
from training.models.formats import rosinality
from training.models.opening import load_networks, open_model
from training.models.pickle_writer import write_pickle
from training.models.snapshots import NETWORKS
from training.networks import stylegan2

FORMATS = ("pkl", "pt", "onnx")
CHECK_SEEDS = (0, 1, 2)
TOLERANCE = 0.5  # Grey levels before rounding, so that no saved pixel is off by more than one.


def export(network: str, out: Path, file_format: str | None, truncation_psi: float, noise_mode: str) -> None:
    suffix = out.suffix.lower().removeprefix(".")
    file_format = file_format or suffix
    if file_format not in FORMATS:
        raise UserError("give --format=pkl, pt or onnx, or end --out in one of them")
    if file_format == "onnx":
        extras.require("ONNX export", "onnx", "onnxscript", "onnxruntime")
    if suffix in (*FORMATS, "safetensors") and suffix != file_format:
        raise UserError(f"--out ends in .{suffix}, but --format is {file_format}")
    if file_format != "onnx" and (truncation_psi, noise_mode) != (1, "const"):
        raise UserError(
            "--trunc and --noise-mode have no effect on a pickle or a checkpoint, whose user chooses them"
        )
    if noise_mode == "random":
        raise UserError("--noise-mode=random cannot be exported, since its pictures cannot be checked")
    networks = open_model(network, ["G_ema"])
    if out.exists() and out.samefile(networks.path):
        raise UserError(f"--out would replace the model itself, {out}")
    outputs.claim(out, "export")
    check_style_options(networks.G_ema, truncation_psi, noise_mode)
    if file_format != "onnx":
        require(networks.G_ema, "nvidia_layout", f"--format={file_format}")
        networks = load_networks(networks.path.absolute(), ["G_ema"], optional=["G", "D"])
    files.make_folder(out.parent)
    with outputs.replacing(out, "export") as partial:
        if file_format == "pkl":
            difference = _export_pickle(networks, partial)
        elif file_format == "pt":
            difference = _export_checkpoint(networks, partial)
        else:
            difference = _export_onnx(FixedGenerator(networks.G_ema, truncation_psi, noise_mode), partial)
        if not difference <= TOLERANCE:
            raise UserError(
                f"the export differs from the model by {difference:.3g} grey levels; nothing was written"
            )
    print(f"Wrote {out}; its pictures are within {difference:.2g} grey levels of the model's")


def _export_pickle(networks: EasyDict, path: Path) -> float:
    networks.setdefault("G", networks.G_ema)
    if not isinstance(networks.get("D"), stylegan2.Discriminator):  # NVIDIA's loader insists on one.
        print("The model has no StyleGAN2 discriminator, so the file gets an untrained one")
        G = networks.G_ema
        networks.D = stylegan2.Discriminator(G.c_dim, G.img_resolution, G.img_channels, img_size=G.img_size)
    write_pickle(networks, path)
    copies = load_networks(path)
    for name in NETWORKS:
        torch.testing.assert_close(
            copies[name].state_dict(), networks[name].state_dict(), rtol=0, atol=0, equal_nan=True
        )
    return _difference(copies.G_ema, networks.G_ema)


def _export_checkpoint(networks: EasyDict, path: Path) -> float:
    G = networks.G_ema
    multiplier, D = rosinality.channel_multiplier(G), networks.get("D")
    fits = isinstance(D, stylegan2.Discriminator) and not D.c_dim and D.b4.architecture == "resnet"
    rosinality.write({"G": networks.get("G", G), "G_ema": G} | ({"D": D} if fits else {}), path)
    print(
        f"In rosinality's code, it is Generator({G.img_resolution}, {G.w_dim}, {G.mapping.num_layers}, "
        f"channel_multiplier={multiplier})"
    )
    return _difference(load_networks(path, ["G_ema"]).G_ema, G)


def _difference(copy: Any, G: Any) -> float:
    z, c = _check_inputs(G)
    return _grey_levels(*(each(z, c, noise_mode="const") for each in (copy, G)))


def _export_onnx(generator: FixedGenerator, path: Path) -> float:
    z, c = _check_inputs(generator.G)
    write_onnx(generator, z[:2], c[:2], path)  # The check has another batch size, which proves it free.
    return _grey_levels(run_onnx(path, z, c), generator(z, c))


def _check_inputs(G: Any) -> tuple[Tensor, Tensor]:
    classes = torch.tensor(CHECK_SEEDS)[:, None] % max(G.c_dim, 1)
    return latents(CHECK_SEEDS, G.z_dim), (classes == torch.arange(G.c_dim)).float()


def _grey_levels(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).abs().max()) * 127.5
