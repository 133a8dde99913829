"""Model files: writing and keeping snapshots, NVIDIA's pickles, opening any of them, and fine-tuning."""
