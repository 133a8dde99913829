"""What `--cfg=quick` learns from: aligned photos, their codes, a bank of their features, and the game."""
