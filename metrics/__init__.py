"""Scores for a generator or a folder of images."""
