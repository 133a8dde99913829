"""Decide whether a Triton kernel serves a call. Each must first agree with plain PyTorch on the device."""

import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from dnnlib.errors import gist

DEVICE_TYPE = "cuda"
TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # PyTorch's side may use TF32.
MAX_ELEMENTS = 2**31 - 2**16  # Offsets are 32-bit, and a last block runs past the end.

WANTED = os.environ.get("FRUGAN_KERNELS") != "0"
allowed = WANTED  # A run with --compile=off clears it.
failures: list[str] = []  # One line for each kernel that was left out.


class Kernel:
    """`trial` calls the public function on [B, C, H, W] in a way that reaches the kernel."""

    def __init__(self, name: str, trial: Callable[[Tensor], Tensor]) -> None:
        self.name, self.trial = name, trial
        self._modules: dict[tuple[torch.device, torch.dtype], ModuleType | None] = {}

    def serving(self, x: Tensor) -> ModuleType | None:
        """The kernel's module, or None where PyTorch does the work. The first call must not be traced."""
        if x.device.type != DEVICE_TYPE or not allowed or torch.compiler.is_compiling():
            return None
        if x.dtype not in TOLERANCE or not 0 < x.numel() <= MAX_ELEMENTS:
            return None
        if (x.device, x.dtype) not in self._modules:
            self._admit(x.device, x.dtype)
        return self._modules[x.device, x.dtype]

    def _admit(self, device: torch.device, dtype: torch.dtype) -> None:
        try:
            module = importlib.import_module(f"torch_utils.ops.triton_{self.name}")
            for layout in (torch.contiguous_format, torch.channels_last):
                results = []
                for route in (None, module):
                    self._modules[device, dtype] = route
                    results.append(self._derivatives(device, dtype, layout))
                for expected, actual in zip(*results, strict=True):
                    error = float((actual - expected).norm() / expected.norm())
                    if not error <= TOLERANCE[dtype]:
                        raise ArithmeticError(f"it differs from PyTorch's by {error:.2g}")
        except Exception as failure:  # Triton is missing, cannot build here, or does not know this GPU.
            self._modules[device, dtype] = None
            failures.append(
                f"{self.name} runs without its {dtype} kernel: {type(failure).__name__}: {gist(failure)}"
            )
            print(failures[-1], file=sys.stderr)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _derivatives(
        self, device: torch.device, dtype: torch.dtype, layout: torch.memory_format
    ) -> list[Tensor]:
        """The output and two derivatives. Eighths keep rounding from moving a value across a kink."""
        x = torch.randint(-16, 17, (2, 5, 6, 7), generator=torch.Generator().manual_seed(0), device="cpu") / 8
        x = x.to(device, dtype, memory_format=layout).requires_grad_()
        y = self.trial(x)
        (first,) = torch.autograd.grad(y, x, y, create_graph=True)
        (second,) = torch.autograd.grad(first, x, first)
        return [result.detach().float() for result in (y, first, second)]
