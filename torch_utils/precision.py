"""Which floating-point type the networks compute in. Weights always stay in float32."""

import torch
from torch import nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def best_precision(device: torch.device, fp16_safe: bool) -> str:
    """The fastest precision with hardware support. Only networks that bound their values are `fp16_safe`."""
    if device.type == "cuda":
        if fp16_safe:
            return "fp16"
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def set_precision(network: nn.Module, precision: str) -> None:
    """Set `compute_dtype` on each submodule that has one."""
    for module in network.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = DTYPES[precision]  # type: ignore[assignment]
