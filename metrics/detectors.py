"""The pretrained networks that turn images into features, and the weights that each must have."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from dnnlib import download
from torch_utils import likeness, torch_files

# timm, open_clip and torch-fidelity take seconds to import, so each detector imports only its own.

INPUT_SIZE = 224
IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TORCH_FIDELITY_RELEASE = "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0"


@dataclass(frozen=True)
class Weights:
    url: str
    sha256: str


@dataclass(frozen=True)
class Detector:
    name: str
    resize: str
    build: Callable[..., nn.Module]  # Takes the files of `weights`.
    weights: tuple[Weights, ...]

    @property
    def checksum(self) -> str:
        return "+".join(weights.sha256 for weights in self.weights)

    def fetch(self) -> list[Path]:
        return [download.fetch(weights.url, weights.sha256) for weights in self.weights]

    def load(self) -> nn.Module:
        files = self.fetch()
        with torch.random.fork_rng(devices=[]):  # Constructors draw initial weights.
            return self.build(*files).eval().requires_grad_(False)


def as_rgb(images: Tensor) -> Tensor:
    return images.expand(-1, 3, -1, -1)


def normalize(pixels: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    return (pixels / 255 - pixels.new_tensor(mean)[:, None, None]) / pixels.new_tensor(std)[:, None, None]


def resize_like_pillow(images: Tensor) -> Tensor:
    """Pillow's bicubic filter, which resizes the width, then the height, and rounds to 8 bits after each."""
    pixels = images.float()
    for size in ((images.shape[2], INPUT_SIZE), (INPUT_SIZE, INPUT_SIZE)):
        pixels = F.interpolate(pixels, size, mode="bicubic", antialias=True).add(0.5).floor().clamp(0, 255)
    return pixels


def timm_network(name: str, state: dict[str, Tensor], **options: Any) -> nn.Module:
    import timm

    with torch.device("meta"):  # Initialising weights takes longer than loading them.
        network = timm.create_model(name, **options)
    network.load_state_dict(state, assign=True)
    return network


class _TokenLinear(nn.Linear):
    """On a CPU, a 1×1 convolution. oneDNN runs that, and on AMD's cores is twice as fast as MKL's product."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.ndim != 3:
            return super().forward(x)
        return F.conv2d(x[:, None].movedim(3, 1), self.weight[:, :, None, None], self.bias).movedim(1, 3)[
            :, 0
        ]


def _with_token_linears(transformer: nn.Module) -> nn.Module:
    for module in transformer.modules():
        if type(module) is nn.Linear:
            module.__class__ = _TokenLinear
    return transformer


# Each of the next five maps uint8 images [B, 3, H, W] to named outputs [B, width].


class Inception(nn.Module):
    def __init__(self, path: Path) -> None:
        from torch_fidelity import FeatureExtractorInceptionV3

        super().__init__()
        self.network = FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], str(path))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features, logits = self.network(images)
        return {"features": features, "logits": logits}


class Vgg(nn.Module):
    """The second fully connected layer after its ReLU, in float16 as in NVIDIA's protocol."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.network = timm_network("vgg16", load_file(path))
        self.network.reset_classifier(0)  # type: ignore[operator]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x

        pixels = interpolate_bilinear_2d_like_tensorflow1x(
            images.float(), size=(INPUT_SIZE, INPUT_SIZE), align_corners=False
        )
        return {"features": self.network(normalize(pixels, *IMAGENET_MEAN_STD)).half()}


class Clip(nn.Module):
    """The image embedding, not normalised."""

    def __init__(self, path: Path) -> None:
        import open_clip

        super().__init__()
        with torch.device("meta"):
            clip = open_clip.CLIP(**open_clip.get_model_config("ViT-B-32-quickgelu"))
        clip.load_state_dict(load_file(path), assign=True)
        self.network = _with_token_linears(clip.visual)
        self.mean_std = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"features": self.network(normalize(resize_like_pillow(images), *self.mean_std))}


class Dinov2(nn.Module):
    """The class token after the last normalisation, at 224 pixels."""

    PATCH = 14
    TRAINED_GRID = 37

    def __init__(self, name: str, path: Path) -> None:
        super().__init__()
        state = load_file(path)
        # Published scores come from Meta's code, which shrinks the position embeddings in its own way:
        # without the antialiasing that timm would use, and with 0.1 added to the size of the new grid.
        class_token, patches = state["pos_embed"].tensor_split([1], dim=1)
        grid = patches.mT.unflatten(2, (self.TRAINED_GRID, self.TRAINED_GRID))
        scale = (INPUT_SIZE // self.PATCH + 0.1) / self.TRAINED_GRID
        patches = F.interpolate(grid, scale_factor=scale, mode="bicubic").flatten(2).mT
        state["pos_embed"] = torch.cat([class_token, patches], dim=1)
        self.network = _with_token_linears(timm_network(name, state, img_size=INPUT_SIZE))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"features": self.network(normalize(resize_like_pillow(images), *IMAGENET_MEAN_STD))}


class Thumbnails(nn.Module):
    """No network, but the pixels that the test for copies compares."""

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"features": likeness.thumbnails(images)}


class Lpips(nn.Module):
    """The perceptual distance of Zhang et al. (CVPR 2018, Eq. 1) on VGG-16, between batches in [-1, 1]."""

    TAPS = (3, 8, 15, 22, 29)  # The last ReLU at each resolution.

    def __init__(self, vgg_path: Path, calibration_path: Path) -> None:
        super().__init__()
        self.layers = timm_network("vgg16", load_file(vgg_path)).get_submodule("features")
        calibration = torch_files.load_weights(calibration_path)
        self.channel_weights = nn.ParameterList(
            calibration[f"lin{level}.model.1.weight"] for level in range(len(self.TAPS))
        )

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        x = normalize(as_rgb(torch.cat([first, second]) + 1) * 127.5, *IMAGENET_MEAN_STD)
        distance = x.new_zeros(len(first))
        weights = dict(zip(self.TAPS, self.channel_weights, strict=True))
        for index, layer in enumerate(list(self.layers.children())[: self.TAPS[-1] + 1]):
            x = layer(x)
            if index in weights:
                a, b = F.normalize(x, dim=1, eps=1e-10).chunk(2)
                distance = distance + ((a - b).square() * weights[index]).sum(1).mean((1, 2))
        return distance


def _hub_weights(model: str, revision: str, sha256: str, file: str = "model.safetensors") -> Weights:
    return Weights(download.hub_url(f"timm/{model}", file, revision), sha256)


def _dinov2(size: str, revision: str, sha256: str) -> Detector:
    name = f"vit_{size}_patch14_dinov2.lvd142m"
    return Detector(
        name, "pillow-bicubic-224", partial(Dinov2, name), (_hub_weights(name, revision, sha256),)
    )


_INCEPTION = Weights(
    f"{TORCH_FIDELITY_RELEASE}/weights-inception-2015-12-05-6726825d.pth",
    "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
)
_VGG = _hub_weights(
    "vgg16.tv_in1k",  # torchvision's IMAGENET1K_V1, which torch-fidelity and LPIPS use.
    "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
)
_LPIPS = Weights(
    f"{TORCH_FIDELITY_RELEASE}/weights-vgg16-lpips.pth",
    "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868",
)
_CLIP = _hub_weights(
    "vit_base_patch32_clip_224.openai",
    "a6f597a30f7b82c51704746581f9a4e41421e878",
    "e6d1bd7789aa45192b3bf90570a789b478bae1b74ebcce7eddd908e83a2b7c31",
    file="open_clip_model.safetensors",
)

THUMBNAILS = Detector("thumbnails", f"box-{likeness.SIDE}", Thumbnails, ())
DETECTORS = {
    "inception": Detector("inception-2015-12-05", "tensorflow-bilinear-299", Inception, (_INCEPTION,)),
    "vgg": Detector("vgg16.tv_in1k", "tensorflow-bilinear-224", Vgg, (_VGG,)),
    "lpips": Detector("lpips-vgg16", "box-to-at-most-256", Lpips, (_VGG, _LPIPS)),
    "clip": Detector("ViT-B-32-quickgelu.openai", "pillow-bicubic-224", Clip, (_CLIP,)),
    "dinov2-small": _dinov2(
        "small",
        "4610ca143709d58a633b6397a74412c2c3842454",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    ),
    "dinov2-large": _dinov2(
        "large",
        "4741e1cafbf45415e77074bb0cb42dba76c8684a",
        "0424a5d1b515278cba3c6640ccbeaacc41de59d3a93df0dd5e494285eea2b355",
    ),
}


def find_detector(key: str, dinov2: str) -> Detector:
    return DETECTORS[f"dinov2-{dinov2}" if key == "dinov2" else key]
