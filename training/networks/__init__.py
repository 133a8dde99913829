"""Generators and discriminators. Each keeps its constructor arguments in `init_kwargs`."""
