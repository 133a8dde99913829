"""Projection, as in Appendix D of Karras et al. (CVPR 2020), and what `projector.py` does with it."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dnnlib import UserError, outputs
from dnnlib.console import progress_bar
from dnnlib.sizes import Size, size_of
from frugan.inference import files, saved_codes
from frugan.inference.renderer import Renderer, noise_maps, to_pictures
from metrics.detectors import DETECTORS
from metrics.perceptual_path_length import LARGEST_SIZE, SMALLEST_SIZE
from torch_utils.abilities import can
from torch_utils.pictures import save_picture
from training.data import depth, images
from training.data.faults import explain
from training.data.transforms import center_crop
from training.models.opening import open_model

W_SAMPLES, W_SEED = 10_000, 123
Z_STARTS = 64
LEARNING_RATE = 0.1
WARM_UP, COOL_DOWN = 0.05, 0.25  # Shares of the search.
JITTER, JITTER_END = 0.05, 0.75  # In units of W's spread; it fades out over this share of the search.
NOISE_PENALTY = 1e5
VIDEO_FPS = 10
RESULTS: dict[str, outputs.Kind] = {
    "proj.png": "sheet",
    "target.png": "sheet",
    "projected_w.npz": "codes",
    "proj.mp4": "video",
}


def project_file(
    network: str, outdir: Path, target: Path, num_steps: int, seed: int, save_video: bool, **rendering: Any
) -> None:
    if target.resolve() in [(outdir / name).resolve() for name in ("target.png", "proj.png")]:
        raise UserError(f"the results would replace the target, {target}; choose another --outdir")
    for name, kind in RESULTS.items():
        if save_video or kind != "video":
            outputs.claim(outdir / name, kind)
    networks = open_model(network, ["G_ema"])
    renderer = Renderer(networks, **rendering)
    G = renderer.G
    if G.img_resolution < SMALLEST_SIZE or G.img_channels not in images.MODE_OF_CHANNELS:
        raise UserError(f"projection needs a grey or RGB model of at least {SMALLEST_SIZE} pixels")
    picture = read_target(
        target, size_of(G), G.img_channels, (networks.training_set_kwargs or {}).get("value_range")
    )
    lpips = DETECTORS["lpips"].load().to(renderer.device)
    files.make_folder(outdir)

    torch.manual_seed(seed)
    wanted = torch.from_numpy(picture).to(renderer.device).permute(2, 0, 1)[None] / 127.5 - 1
    history = project(G, renderer.label, wanted, lpips, num_steps)
    codes = history[:, None].expand(-1, G.num_ws, -1) if can(G, "w_space") else history

    save_picture(outdir / "proj.png", to_pictures(renderer.images(codes[-1:]))[0])
    save_picture(outdir / "target.png", picture)
    saved_codes.write(outdir / "projected_w.npz", G, codes[-1:], renderer.label)
    if save_video:
        frames = (np.hstack([picture, step]) for step in renderer.pictures(codes, num_steps, "Video"))
        files.save_video(outdir / "proj.mp4", frames, VIDEO_FPS)
    print(f"Wrote proj.png, target.png, projected_w.npz{', proj.mp4' * save_video} to {outdir}")


def read_target(
    path: Path, size: Size, channels: int, value_range: depth.ValueRange | None = None
) -> np.ndarray:
    """uint8 [H, W, C], prepared as training images are."""
    try:
        with path.open("rb") as file:
            if depth.is_deep(image := images.open_image(file)) and value_range in (None, "full"):
                value_range = depth.range_of_set([depth.levels_of(image)])
            image = center_crop(images.decode(images.open_image(file), channels, value_range or "full"), size)
    except Exception as error:  # Pillow's decoders raise many types.
        raise UserError(f"cannot read the target {path}: {explain(error)}") from error
    return np.array(image).reshape(*size.shape, channels)


def project(G: Any, label: Tensor, target: Tensor, distance: Callable[..., Tensor], steps: int) -> Tensor:
    """w after each step, or z where there is no W. `target` is [1, C, H, W] in [-1, 1].

    StyleGAN2's noise maps are searched too, so that w need not explain fine grain, and are then discarded.
    """
    G = copy.deepcopy(G)
    shrink = max(G.img_resolution // LARGEST_SIZE, 1)
    target = F.avg_pool2d(target, shrink)

    def mismatch_of(code: Tensor) -> Tensor:
        if can(G, "w_space"):
            image = G.synthesis(code.expand(1, G.num_ws, -1), noise_mode="const")
        else:
            image = G(code[None], label, noise_mode="const")
        return distance(F.avg_pool2d(image, shrink), target).sum()

    if can(G, "w_space"):
        (w, spread), noises = w_statistics(G, label), noise_maps(G)
    else:  # Z has no centre to start from: only a latent's direction counts.
        w = min(
            torch.randn(Z_STARTS, G.z_dim, device=target.device), key=lambda z: mismatch_of(z).item()
        ).clone()
        spread, noises = math.sqrt(G.z_dim), []
    for noise in noises:
        noise.normal_().requires_grad_()
    optimizer = torch.optim.Adam([w.requires_grad_(), *noises])
    history = w.new_empty(steps, len(w))
    with progress_bar("Projecting", steps, "step") as bar:
        for step in range(steps):
            optimizer.param_groups[0]["lr"], jitter = schedule(step / steps)
            mismatch = mismatch_of(w + torch.randn_like(w) * (spread * jitter))
            optimizer.zero_grad()
            (mismatch + NOISE_PENALTY * sum(map(autocorrelation, noises))).backward()
            optimizer.step()
            with torch.no_grad():
                history[step] = w
                for noise in noises:
                    deviation, mean = torch.std_mean(noise, correction=0)
                    noise.sub_(mean).div_(deviation)
            if bar.update():
                bar.set_postfix(distance=mismatch.item())
    print(f"Distance to the target after {steps} steps: {mismatch.item():.4g}")
    return history


def w_statistics(G: Any, label: Tensor) -> tuple[Tensor, float]:
    """The mean of W, and the root mean square distance from it."""
    z = torch.from_numpy(np.random.RandomState(W_SEED).randn(W_SAMPLES, G.z_dim)).float().to(label.device)
    w = torch.cat([G.mapping(part, label.expand(len(part), -1))[:, 0].clone() for part in z.split(1000)])
    return w.mean(0), math.sqrt(w.var(0, correction=0).sum())


def schedule(progress: float) -> tuple[float, float]:
    """The learning rate and the jitter on w, a share `progress` into the search."""
    cooling = math.sin(min((1 - progress) / COOL_DOWN, 1) * math.pi / 2) ** 2
    fading = max(1 - progress / JITTER_END, 0) ** 2
    return LEARNING_RATE * min(progress / WARM_UP, 1) * cooling, JITTER * fading


def autocorrelation(noise: Tensor) -> Tensor:
    """Squared correlation between neighbours, summed over scales down to 8×8: near 0 for white noise."""
    pyramid = [noise[None]]
    while min(pyramid[-1].shape[1:]) > 8:
        pyramid.append(F.avg_pool2d(pyramid[-1], 2))
    return torch.stack([(x * x.roll(1, axis)).mean() for x in pyramid for axis in (1, 2)]).square().sum()
