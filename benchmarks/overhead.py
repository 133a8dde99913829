"""What DANI and QADDRS add to Projected GAN's iteration: `python -m benchmarks.overhead`.

The difference of two whole iterations would drown in their noise, so each method's own work, forward
and backward, is timed alone on the tensors that it gets in an iteration.
"""

import json
import timeit
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.step import CASES
from benchmarks.synthetic import build_trainer, config_for, random_batch
from torch_utils.memory import reuse_freed_memory


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    return min(timeit.repeat(work, number=1, repeat=repeats))


def main() -> None:
    config = config_for(**CASES["projected-dani"], reject="qaddrs")
    reuse_freed_memory()
    trainer = build_trainer(config, "cpu")
    loss: Any = trainer.loss
    batch, dani, maps = random_batch(trainer), loss.feature_pipe.pipes[0], []
    with dani.register_forward_pre_hook(
        lambda _, x: maps.append(x[0].detach().requires_grad_(x[0].requires_grad))
    ):
        trainer.step(*batch)
    logits = torch.randn(config.experiment.batch_size, 100, requires_grad=True)

    def inject() -> None:
        for x in maps:
            noisy = dani(x)
            if x.requires_grad:
                torch.autograd.grad(noisy, x, x)

    def reject() -> None:
        for real in (True, False):
            torch.autograd.grad(loss.rejection.mean(logits, logits, real), logits)
        loss.rejection.step(loss.controller.p)

    iteration = best_seconds(lambda: trainer.step(*batch), repeats=2)
    own = {"dani": best_seconds(inject, repeats=10), "qaddrs": best_seconds(reject, repeats=10)}
    shares = {f"{name}_percent": round(100 * seconds / iteration, 4) for name, seconds in own.items()}
    print(json.dumps({"iteration_sec": round(iteration, 2)} | shares))


if __name__ == "__main__":
    main()
