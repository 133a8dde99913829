"""QADDRS: quality aware dynamic discriminator rejection sampling (Zhang et al., CVPR 2025).

It needs only torch and `frugan_core`.
"""

from frugan_core.overfitting import OverfittingController
from qaddrs.rejection import Rejection

__all__ = ["OverfittingController", "Rejection"]
