"""DANI: dual adaptive noise injection (Zhang et al., ACM MM 2024). Needs only torch."""

from dani.noise import NoiseInjection
from torch_utils.diffusion import ForwardDiffusion
from torch_utils.overfitting import OverfittingController

__all__ = ["ForwardDiffusion", "NoiseInjection", "OverfittingController"]
