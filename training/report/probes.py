"""Exhibits that need the live run: what D sees, and the training images nearest to the samples."""

from contextlib import ExitStack
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils.pictures import quantise
from training.dataset import ImageFolderDataset
from training.loss.base import Batch, GANLoss
from training.report.exhibits import Exhibit, Strip, tiles_of
from training.trainer import Trainer

MOST_VIEWED = 16
UNCLIPPED = 0.98  # The share of values that the dimming keeps in range.
PAIRS = 8
MOST_SEARCHED = 2000
SEARCH_SIDE = 32
CHUNK = 64


def discriminator_view(trainer: Trainer, class_names: list[str]) -> Exhibit:
    """One pass of D's main phase on the last batch, which leaves no trace. All ranks call this together."""
    loss, batch, strips = trainer.loss, trainer.phases[0].rounds[0], []
    with trainer.rehearsal(optimising=False), torch.no_grad():
        fake = loss.generate(batch.z, batch.fake_c)
        for label, images, c in (("Reals", batch.real, batch.real_c), ("Fakes", fake, batch.fake_c)):
            logits, pixels, features = _look(loss, images, c)
            scores, weights = logits.mean(1), _weights(loss, logits, label == "Reals", batch)
            places = np.linspace(0, len(scores) - 1, min(len(scores), MOST_VIEWED)).round()
            shown = scores.argsort(descending=True)[places.astype(int).tolist()]
            captions = [f"{score:+.2f}" for score in scores[shown].tolist()]
            if class_names:
                classes = c[shown].argmax(1).tolist()
                captions = [f"{text} {class_names[i]}" for text, i in zip(captions, classes, strict=True)]
            marks = ["" if weight else "rejected" for weight in weights[shown].tolist()]
            strips.append(Strip(label, tiles_of(_dimmed(pixels[shown], least=1)), captions, marks))
            if features is not None:
                maps = features[shown, :3].float()
                tiles = tiles_of(_dimmed(maps - maps.mean((0, 2, 3), keepdim=True), least=1e-6))
                strips.append(Strip("Three channels of their features", tiles))
    return Exhibit(
        f"One pass at {trainer.images_shown / 1000:g} kimg, ordered by D's score. Pictures are dimmed where "
        "augmentation or noise takes them out of range.",
        strips,
    )


def _look(loss: GANLoss, images: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The logits, D's input, and its finest feature map if a pipe acts there."""
    inputs, maps = list[Tensor](), list[Tensor]()
    with ExitStack() as hooks:
        hooks.enter_context(loss.D.register_forward_pre_hook(lambda _, args: inputs.append(args[0])))
        hooks.enter_context(loss.feature_pipe.register_forward_hook(lambda _, args, x: maps.append(x)))
        logits = loss.discriminate(images, c)
    return logits, inputs[0], maps[0] if maps else None


def _weights(loss: GANLoss, logits: Tensor, real: bool, batch: Batch) -> Tensor:
    """How much each sample counts in D's loss, which is the derivative of the loss's own reduction."""
    with torch.enable_grad():
        losses = torch.zeros_like(logits, requires_grad=True)
        return torch.autograd.grad(loss.reduce_d_loss(losses, logits, real, batch), losses)[0].sum(1)


def _dimmed(images: Tensor, least: float) -> np.ndarray:
    images = images.float().nan_to_num(0).cpu()
    sizes = images.abs().flatten()
    scale = max(float(sizes.kthvalue(round(UNCLIPPED * len(sizes))).values), least)
    return quantise(images / scale).numpy()


class NearestSearch:
    """By the distance between thumbnails, which needs no detector and shows plain copying."""

    def __init__(self, dataset: ImageFolderDataset) -> None:
        self.dataset, self.searched = dataset, min(dataset.num_originals, MOST_SEARCHED)

    @cached_property
    def _thumbnails(self) -> Tensor:
        """The searched images, and then their mirror images."""
        chunks = (range(self.searched)[start : start + CHUNK] for start in range(0, self.searched, CHUNK))
        small = torch.cat([_shrink(self.dataset.images(chunk)) for chunk in chunks])
        return torch.cat([small, small.flip(3)]).flatten(1)

    def exhibit(self, samples: np.ndarray, kimg: float) -> Exhibit:
        """The closest pairs for uint8 samples [n, C, H, W]."""
        distances, nearest = torch.cdist(_shrink(samples).flatten(1), self._thumbnails).min(1)
        order = distances.argsort(stable=True).numpy()
        _, firsts = np.unique(nearest.numpy()[order] % self.searched, return_index=True)
        shown = order[np.sort(firsts)[:PAIRS]].tolist()  # One for each training image.
        mirrored, originals = np.divmod(nearest[shown].numpy(), self.searched)
        reals = self.dataset.images(originals)
        reals[mirrored == 1] = reals[mirrored == 1, :, :, ::-1]
        names = [
            self.dataset.file_name(index) + ", mirrored" * flip
            for index, flip in zip(originals.tolist(), mirrored.tolist(), strict=True)
        ]
        levels = (distances[shown] / self._thumbnails.shape[1] ** 0.5).tolist()
        among = "all" if self.searched == self.dataset.num_originals else "the first"
        return Exhibit(
            f"Of {len(samples)} samples at {kimg:g} kimg, those nearest to a training image, among {among} "
            f"{self.searched:,}. The number is the root-mean-square difference of their thumbnails, in grey "
            "levels. The memorization metric also finds copies that have shifted or changed colour.",
            [
                Strip("Sample", tiles_of(samples[shown]), [f"{level:.1f}" for level in levels]),
                Strip("Training image", tiles_of(reals), names),
            ],
        )


def _shrink(images: np.ndarray) -> Tensor:
    side = min(images.shape[2], SEARCH_SIDE)
    return torch.stack([F.adaptive_avg_pool2d(torch.tensor(image).float(), side) for image in images])
