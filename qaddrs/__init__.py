"""QADDRS: quality aware dynamic discriminator rejection sampling (Zhang et al., CVPR 2025).

It needs only torch.
"""

from qaddrs.rejection import Rejection
from torch_utils.overfitting import OverfittingController

__all__ = ["OverfittingController", "Rejection"]
