"""Timings and GPU checks."""

from dnnlib.paths import set_torch_defaults

set_torch_defaults()  # As train.py does, before any benchmark imports torch.
