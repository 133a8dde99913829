"""Each preset's memory on a GPU, counted on the `meta` device: `python -m benchmarks.memory`."""

import weakref
from typing import Any

import click
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.synthetic import build_trainer, config_for
from dnnlib.cli import Command

#: Each preset at its usual size, in the precision that it has on a recent GPU.
PRESETS = [
    ("quick", 256, "bf16"),
    ("auto", 256, "fp16"),
    ("auto", 1024, "fp16"),
    ("low_shot", 256, "fp16"),
    ("stylegan2", 1024, "fp16"),
    ("paper256", 256, "fp16"),
    ("paper512", 512, "fp16"),
    ("paper1024", 1024, "fp16"),
    ("cifar", 32, "fp16"),
    ("insgen", 256, "fp16"),
    ("fastgan", 256, "fp32"),
    ("fastgan_lite", 256, "fp32"),
]


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.most = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        known = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in known:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, count: int) -> None:
        self.live += count
        self.most = max(self.most, self.live)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    return {id(storage): storage for storage in storages}


@click.command(cls=Command)
def main() -> None:
    """Print the GiB of the state and of the largest uncompiled phase, without cuDNN's workspaces."""
    for cfg, resolution, precision in PRESETS:
        trainer = build_trainer(config_for(resolution, cfg=cfg, precision=precision), "meta")
        held = [*trainer.tensors().values(), *trainer.loss.buffers()]
        with Peak() as peak:
            for phase in trainer.phases:
                phase.eager(*phase.rounds[0])
        total = sum(storage.nbytes() for storage in _storages(held).values()) + peak.most
        print(f"| `{cfg}` | {resolution} | {trainer.execution.batch_gpu} | {total / 2**30:.1f} |")


if __name__ == "__main__":
    main()
