"""How much arithmetic an iteration needs, and how fast the machine does nothing but convolve."""

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.benchmark import Timer
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.synthetic import build_trainer
from training.settings.config import Config

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MANY = 2**20  # Iterations.
CHANNELS, SIDE = 256, 32
BATCH = {"cpu": 8, "cuda": 256}  # Enough to fill the device.


def flops_per_image(config: Config) -> float:
    """Of convolutions and matrix products done directly, with each phase at its own frequency."""
    total = 0.0
    for phase in build_trainer(config, "meta").phases:
        graph = make_fx(phase.eager)(*phase.rounds[0])  # The counter cannot follow `autograd.grad`.
        graph.graph.eliminate_dead_code()
        graph.recompile()
        with FlopCounterMode(display=False) as counter:
            graph(*phase.rounds[0])
        total += len(phase.rounds) * counter.get_total_flops() * phase.runs(0, MANY) / MANY
    return total / config.experiment.batch_size


def convolution_rate(device: str, precision: str) -> float:
    """FLOP/s of a wide 3×3 layer's forward pass, which is the library's best case."""
    x, weight = (
        torch.randn(shape).to(device, DTYPES[precision], memory_format=torch.channels_last)
        for shape in ((BATCH[device], CHANNELS, SIDE, SIDE), (CHANNELS, CHANNELS, 3, 3))
    )
    work = {"convolve": lambda: F.conv2d(x, weight, padding=1)}
    timer = Timer("convolve()", globals=work, num_threads=torch.get_num_threads())
    return 2 * BATCH[device] * SIDE**2 * weight.numel() / timer.blocked_autorange(min_run_time=2).median
