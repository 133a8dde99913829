"""Resampling and activation operations, each differentiable any number of times."""
