"""D's scores on reals that it has never seen: the direct picture of overfitting."""

import math

import numpy as np
import torch

from frugan_core.overfitting import signs
from training.dataset import ImageFolderDataset
from training.step.trainer import Trainer

MOST_PAIRS = 64


class HoldoutProbe:
    """Held-out and training images alternate in each pass, so that BatchNorm favours neither."""

    def __init__(self, trainer: Trainer, dataset: ImageFolderDataset, held_out: ImageFolderDataset) -> None:
        self.trainer, step = trainer, math.lcm(2, trainer.execution.batch_gpu) // 2
        places = np.arange(math.ceil(MOST_PAIRS / step) * step)
        sides = [(each, places * each.num_originals // len(places)) for each in (dataset, held_out)]
        self.images, self.labels = (
            torch.from_numpy(np.stack(pair, 1)).flatten(0, 1)
            for pair in ([each.images(i) for each, i in sides], [each.labels(i) for each, i in sides])
        )

    def __call__(self) -> dict[str, float]:
        """Through the augmentation, as in training. It leaves no trace. All ranks call this together."""
        trainer, size = self.trainer, self.trainer.execution.batch_gpu
        passes = zip(
            *(each.to(trainer.device).split(size) for each in (self.images, self.labels)), strict=True
        )
        with trainer.rehearsal(optimising=False), torch.no_grad():
            logits = torch.cat([trainer.loss.discriminate(images / 127.5 - 1, c) for images, c in passes])
        seen, unseen = logits[0::2], logits[1::2]
        return {
            "Loss/scores/holdout": float(unseen.mean()),
            "Loss/signs/holdout": float(signs(unseen).mean()),
            "Loss/scores/gap": float(seen.mean() - unseen.mean()),
        }
