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
from training.models.opening import load_networks, open_model
from training.models.pickle_writer import write_pickle
from training.models.snapshots import NETWORKS

CHECK_SEEDS = (0, 1, 2)
TOLERANCE = 0.5  # Grey levels before rounding, so that no saved pixel is off by more than one.


def export(network: str, out: Path, file_format: str | None, truncation_psi: float, noise_mode: str) -> None:
    suffix = out.suffix.lower().removeprefix(".")
    file_format = file_format or suffix
    if file_format not in ("pkl", "onnx"):
        raise UserError("give --format=pkl or --format=onnx, or end --out in .pkl or .onnx")
    if file_format == "onnx":
        extras.require("ONNX export", "onnx", "onnxscript", "onnxruntime")
    if suffix in ("pkl", "onnx", "safetensors") and suffix != file_format:
        raise UserError(f"--out ends in .{suffix}, but --format is {file_format}")
    if file_format == "pkl" and (truncation_psi, noise_mode) != (1, "const"):
        raise UserError("--trunc and --noise-mode have no effect on a pickle, whose user chooses them")
    if noise_mode == "random":
        raise UserError("--noise-mode=random cannot be exported, since its pictures cannot be checked")
    networks = open_model(network, ["G_ema"])
    if out.exists() and out.samefile(networks.path):
        raise UserError(f"--out would replace the model itself, {out}")
    outputs.claim(out, "export")
    check_style_options(networks.G_ema, truncation_psi, noise_mode)
    if file_format == "pkl":
        require(networks.G_ema, "nvidia_layout", "--format=pkl")
        networks = load_networks(networks.path.absolute())
    files.make_folder(out.parent)
    with outputs.replacing(out, "export") as partial:
        if file_format == "pkl":
            difference = _export_pickle(networks, partial)
        else:
            difference = _export_onnx(FixedGenerator(networks.G_ema, truncation_psi, noise_mode), partial)
        if not difference <= TOLERANCE:
            raise UserError(
                f"the export differs from the model by {difference:.3g} grey levels; nothing was written"
            )
    print(f"Wrote {out}; its pictures are within {difference:.2g} grey levels of the model's")


def _export_pickle(networks: EasyDict, path: Path) -> float:
    write_pickle(networks, path)
    copies = load_networks(path)
    for name in NETWORKS:
        torch.testing.assert_close(
            copies[name].state_dict(), networks[name].state_dict(), rtol=0, atol=0, equal_nan=True
        )
    z, c = _check_inputs(networks.G_ema)
    return _grey_levels(*(source.G_ema(z, c, noise_mode="const") for source in (copies, networks)))


def _export_onnx(generator: FixedGenerator, path: Path) -> float:
    z, c = _check_inputs(generator.G)
    write_onnx(generator, z[:2], c[:2], path)  # The check has another batch size, which proves it free.
    return _grey_levels(run_onnx(path, z, c), generator(z, c))


def _check_inputs(G: Any) -> tuple[Tensor, Tensor]:
    classes = torch.tensor(CHECK_SEEDS)[:, None] % max(G.c_dim, 1)
    return latents(CHECK_SEEDS, G.z_dim), (classes == torch.arange(G.c_dim)).float()


def _grey_levels(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).abs().max()) * 127.5
