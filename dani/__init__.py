"""DANI: dual adaptive noise injection (Zhang et al., ACM MM 2024). Needs only torch and `frugan_core`."""

from dani.noise import NoiseInjection
from frugan_core.diffusion import ForwardDiffusion
from frugan_core.overfitting import OverfittingController

__all__ = ["ForwardDiffusion", "NoiseInjection", "OverfittingController"]
