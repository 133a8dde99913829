"""Configuration, data, networks, losses and the training loop."""
