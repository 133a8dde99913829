"""A trained generator, from Python."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from PIL import Image

from dnnlib import EasyDict, UserError
from frugan.inference.options import NOISE_MODES, SEED_LIMIT
from frugan.inference.renderer import Renderer
from torch_utils.launch import pick_device
from training.models.opening import load_networks


class Model:
    """`G` is the averaged generator, a `torch.nn.Module`, and `path` the file that it came from."""

    def __init__(self, networks: EasyDict, device: str) -> None:
        self._networks, self._device = networks, device
        self._renderer: tuple[tuple[Any, ...], Renderer] | None = None
        self.G, self.path = networks.G_ema.to(pick_device(device)), networks.path
        self.class_names: list[str] = networks.class_names

    def generate(
        self,
        seeds: Iterable[int] | int,
        *,
        trunc: float = 1,
        class_name: str | int | Sequence[float] | None = None,
        noise_mode: Literal["const", "random", "none"] = "const",
    ) -> list[Image.Image]:
        """The picture that `generate.py` gives for each seed. A class is a name, an index or a vector."""
        try:
            numbers = [operator.index(seed) for seed in (seeds if isinstance(seeds, Iterable) else [seeds])]
        except TypeError:
            raise UserError(f"seeds must be whole numbers, as in range(16), not {seeds!r:.60}") from None
        if not all(0 <= seed < SEED_LIMIT for seed in numbers):
            raise UserError(f"seeds must be from 0 to {SEED_LIMIT - 1}")
        if noise_mode not in NOISE_MODES:
            raise UserError(f"noise_mode must be one of {', '.join(NOISE_MODES)}, not {noise_mode!r}")
        if isinstance(class_name, Iterable) and not isinstance(class_name, str):
            class_name = ",".join(str(float(value)) for value in class_name)
        label = None if class_name is None else str(class_name)
        if self._renderer is None or self._renderer[0] != (label, trunc, noise_mode):
            # Preparing one takes longer than a few pictures do.
            self._renderer = (
                (label, trunc, noise_mode),
                Renderer(
                    self._networks,
                    class_name=label,
                    truncation_psi=trunc,
                    noise_mode=noise_mode,
                    device=self._device,
                ),
            )
        renderer = self._renderer[1]
        pictures = renderer.pictures(renderer.seed_codes(numbers), len(numbers), "Generating")
        return [
            Image.fromarray(picture[:, :, 0] if picture.shape[2] == 1 else picture) for picture in pictures
        ]


def load(network: str | os.PathLike[str], device: str = "auto") -> Model:
    """Open anything that `--network` takes. No code in the file is run. `device` is auto, cpu or cuda."""
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(f"device must be auto, cpu or cuda, not {device!r}")
    return Model(load_networks(os.fspath(network), ["G_ema"]), device)
