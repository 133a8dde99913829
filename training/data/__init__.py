"""The parts of `training.dataset` and `dataset_tool.py`. None of them imports torch."""
