"""Which floating-point type the networks compute in. Weights always stay in float32."""

import torch
from torch import nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_fp16_safe(network: nn.Module) -> bool:
    """Only blocks that clamp their values are."""
    return any(getattr(module, "use_fp16", False) for module in network.modules())


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def best_precision(device: torch.device, network: nn.Module, may_use_bf16: bool = True) -> str:
    """The fastest precision with hardware support. fp16 is how StyleGAN2's released code trains."""
    if device.type == "cuda" and is_fp16_safe(network):
        return "fp16"
    return "bf16" if may_use_bf16 and has_bf16(device) else "fp32"


def set_precision(network: nn.Module, precision: str) -> None:
    """Set `compute_dtype` on each submodule that has one."""
    for module in network.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = DTYPES[precision]  # type: ignore[assignment]
