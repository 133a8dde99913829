"""The pretrained timm network through which Projected GAN looks at images."""

import difflib
import logging
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.models import PretrainedCfg
from torch import Tensor, nn
from torch.func import functional_call

from dnnlib import UserError, download
from dnnlib.errors import gist
from dnnlib.sizes import Size
from torch_utils import torch_files
from training.networks.freezing import freeze

REDUCTIONS = [4, 8, 16, 32]
LOCAL_FILE_HINT = "give a local weights file instead"
CHECKPOINT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")  # Where timm's trainer puts them.


class Backbone(nn.Module):
    """Maps images in [-1, 1], of one `size`, to four feature maps, finest first.

    It has no parameters and stays in evaluation mode. Without a `state`, that of timm's feature network,
    its weights are random until `load` or `load_state_dict` replaces them.
    """

    input_scale: Tensor
    input_shift: Tensor

    def __init__(self, name: str, size: Size, state: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        self.name, self.size = name, size
        config = _config(name)
        mean, std = (torch.tensor(values)[:, None, None] for values in (config.mean, config.std))
        self.register_buffer("input_scale", 0.5 / std)
        self.register_buffer("input_shift", (0.5 - mean) / std)
        self.network = _feature_network(name)
        if state is not None:
            self.network.load_state_dict(state)
        self.shapes = self._freeze(self.network)  # (C, H, W) of each map
        self.eval()

    def _freeze(self, network: Any) -> list[torch.Size]:
        try:
            maps = freeze(network, torch.zeros(1, 3, *self.size.shape))
        except (AssertionError, RuntimeError) as error:
            raise UserError(
                f"{self.name} cannot take {self.size.resolution} px images: {gist(error)}"
            ) from error
        return [x.shape[1:] for x in maps]

    def load(self, weights: str | Path | None) -> None:
        path = prefetch_features(self.name) if weights is None else Path(weights)
        with torch.random.fork_rng(devices=[]):  # Building a model draws weights, which are thrown away.
            network = _feature_network(self.name, read_weights(self.name, path))
        shift_statistics(network, _config(self.name).input_size)
        self._freeze(network)
        self.network.load_state_dict(network.state_dict())

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(False)

    def forward(self, img: Tensor, dtype: torch.dtype) -> list[Tensor]:
        x = torch.addcmul(self.input_shift, img, self.input_scale)  # This also repeats a grey channel.
        x = x.to(dtype).contiguous(memory_format=torch.channels_last)
        buffers = self.network.named_buffers()
        cast = {key: b.to(dtype) for key, b in buffers if b.is_floating_point() and b.dtype != dtype}
        return functional_call(self.network, cast, (x,))


def shift_statistics(network: nn.Module, input_size: tuple[int, ...]) -> None:
    """Move BatchNorm's running statistics one step towards those of an all-zero input.

    The published code does so as it counts channels, and so its scores come from the shifted network.
    """

    def use_batch_statistics(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        norm.training = inputs[0][0, 0].numel() > 1  # A pooled value has no variance.

    norms = [module for module in network.eval().modules() if isinstance(module, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(use_batch_statistics) for norm in norms]
    with torch.no_grad():
        network(torch.zeros(1, *input_size))
    for hook in hooks:
        hook.remove()
    network.eval()


def prefetch_features(name: str) -> Path:
    """The file of a model's pretrained weights. Only the first call needs a connection."""
    config = _config(name)
    if not config.hf_hub_id:
        raise UserError(f"timm has no pretrained weights for {name} on huggingface.co; {LOCAL_FILE_HINT}")
    repository, _, revision = config.hf_hub_id.partition("@")
    address = download.hub_url(repository, config.hf_hub_filename or "model.safetensors", revision or "main")
    try:
        return download.fetch(address)
    except UserError as error:
        raise UserError(f"{error}, or {LOCAL_FILE_HINT}") from error


def _config(name: str) -> PretrainedCfg:
    known = {*timm.list_models(), *timm.list_models(include_tags=True)}
    if name not in known:
        nearest = difflib.get_close_matches(name, known)
        hint = f"the nearest names are {', '.join(nearest)}" if nearest else "see timm.list_models()"
        raise UserError(f"timm has no model {name!r}; {hint}")
    return timm.get_pretrained_cfg(name) or PretrainedCfg()


def _feature_network(name: str, state: dict[str, Tensor] | None = None) -> nn.Module:
    """`state` is that of the whole classifier; timm knows which part the features need."""
    unsuitable = f"{name} is not a convolutional network with feature maps at 1/4, 1/8, 1/16 and 1/32 size"
    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)  # It would warn that the head's weights go unused.
    try:
        network: Any = timm.create_model(
            name,
            features_only=True,
            out_indices=(-4, -3, -2, -1),
            pretrained=state is not None,
            pretrained_cfg_overlay={"state_dict": state},
        )
    except (AssertionError, IndexError, RuntimeError) as error:
        raise UserError(f"{unsuitable}: {gist(error)}") from error
    finally:
        logger.setLevel(level)
    if network.feature_info.reduction() != REDUCTIONS or getattr(network, "output_fmt", "NCHW") != "NCHW":
        raise UserError(unsuitable)
    return network


def read_weights(name: str, path: Path) -> dict[str, Tensor]:
    """Every tensor of the model, checked: timm itself leaves those of a feature network random if absent."""
    if not path.is_file():
        raise UserError(f"{path}: no such weights file")
    try:
        if path.suffix == ".safetensors":
            state: Any = safetensors.torch.load(path.read_bytes())
        else:
            state = torch_files.load_weights(path)
        state = next((state[key] for key in CHECKPOINT_KEYS if state.get(key)), state)
        state = timm.models.clean_state_dict(state)
    except Exception as error:  # A damaged file can fail anywhere in either parser.
        raise UserError(f"{path} is damaged, or is not a safetensors or PyTorch file of tensors") from error

    model: Any = timm.create_model(name)
    classifier = model.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{head}." for head in ([classifier] if isinstance(classifier, str) else classifier))
    expected = model.state_dict()
    for key in {**expected, **state}:
        if key.startswith(heads) or key.endswith("num_batches_tracked"):
            continue
        if key not in expected:
            fault = "does not belong to it"
        elif not isinstance(state.get(key), Tensor):
            fault = "is missing"
        elif state[key].shape != expected[key].shape:
            fault = f"has shape {list(state[key].shape)}, not {list(expected[key].shape)}"
        elif not state[key].isfinite().all():
            fault = "is not finite"
        else:
            expected[key] = state[key]
            continue
        raise UserError(f"{path} does not hold weights for {name}: {key} {fault}")
    return expected
