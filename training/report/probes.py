"""The exhibit that needs the live run: what D sees."""

from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from frugan_core.loss import Batch, GANLoss
from torch_utils import distributed
from torch_utils.pictures import quantise
from training.report.exhibits import Exhibit, Strip, tiles_of
from training.step.trainer import Trainer

MOST_VIEWED = 16
UNCLIPPED = 0.98  # The share of values that the dimming keeps in range.


def discriminator_view(trainer: Trainer, class_names: list[str]) -> Exhibit:
    """One pass of D's main phase on the last batch, which leaves no trace. All ranks call this together."""
    loss, batch, strips = trainer.loss, trainer.phases[0].rounds[0], []
    with trainer.rehearsal(optimising=False), torch.no_grad():
        with distributed.failing_together():  # Before the reductions, in which the ranks wait for each other.
            fake = loss.generate(batch.z, batch.fake_c)
            sides = (("Reals", batch.real, batch.real_c), ("Fakes", fake, batch.fake_c))
            looks = [(label, c, *_look(loss, images, c)) for label, images, c in sides]
        counted = [_weights(loss, logits, label == "Reals", batch) for label, _, logits, *_ in looks]
        for (label, c, logits, pixels, features), weights in zip(looks, counted, strict=True):
            scores = logits.mean(1)
            places = np.linspace(0, len(scores) - 1, min(len(scores), MOST_VIEWED)).round()
            shown = scores.argsort(descending=True)[places.astype(int).tolist()]
            captions = [f"{score:+.2f}" for score in scores[shown].tolist()]
            if class_names:
                classes = c[shown].argmax(1).tolist()
                captions = [f"{text} {class_names[i]}" for text, i in zip(captions, classes, strict=True)]
            marks = ["" if weight else "rejected" for weight in weights[shown].tolist()]
            strips.append(
                Strip(label, tiles_of(_dimmed(pixels[shown], least=1)), captions, marks, label == "Fakes")
            )
            if features is not None:
                maps = features[shown, :3].float()
                tiles = tiles_of(_dimmed(maps - maps.mean((0, 2, 3), keepdim=True), least=1e-6))
                strips.append(Strip("Three channels of their features", tiles, public=label == "Fakes"))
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
    # Above 0, where a hinge or a square would hide that a sample counts.
    inputs = [1 + loss.d_penalty(logits if real else -logits), logits.clone()]
    with torch.enable_grad():
        losses, logits = (each.requires_grad_() for each in inputs)
        slopes = torch.autograd.grad(
            loss.reduce_d_loss(losses, logits, real, batch), inputs, materialize_grads=True
        )
    return torch.cat(slopes, 1).abs().sum(1)


def _dimmed(images: Tensor, least: float) -> np.ndarray:
    images = images.float().nan_to_num(0).cpu()
    sizes = images.abs().flatten()
    scale = max(float(sizes.kthvalue(round(UNCLIPPED * len(sizes))).values), least)
    return quantise(images / scale).numpy()
