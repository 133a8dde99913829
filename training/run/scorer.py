"""The metrics, as a run applies them to its snapshots."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dnnlib import UserError
from metrics.evaluator import Evaluator
from metrics.registry import check_names, headline
from training.dataset import ImageFolderDataset
from training.settings.config import Config


class Score(NamedTuple):
    """A snapshot's result under the first metric that ranks, and log lines for all of them."""

    metric: str
    protocol: str  # Equal for scores that can be compared.
    results: dict[str, float]
    cost: float | None  # Lower is better. None if no metric ranks.
    lines: list[str]


class Scorer:
    """The constructor makes every check that could fail later."""

    def __init__(
        self, config: Config, training_set: ImageFolderDataset, G: Any, device: torch.device
    ) -> None:
        experiment, execution = config.experiment, config.execution
        side, channels = training_set.resolution, training_set.num_channels
        path = execution.metrics_data or training_set.path
        if execution.metrics_data and not any(m.needs_reference for m in check_names(execution.metrics)):
            raise UserError("--metrics-data would have no effect: none of these metrics has a reference set")
        # The reference is prepared as the training set is, but is never a subset and never mirrored.
        labelled = training_set.label_dim > 0 and not execution.metrics_data
        scale = training_set.value_range if training_set.has_deep_images else None
        reference = ImageFolderDataset(path, side, labelled, num_channels=channels, value_range=scale)
        sizes = (reference.native_resolution, training_set.native_resolution)
        if execution.metrics_data and isinstance(sizes[0], int) and sizes[0] not in (side, sizes[1]):
            raise UserError(
                f"--metrics-data has images of {sizes[0]} px, and this run makes {side} px; resizing "
                "changes a score, so prepare the reference as the training set, with dataset_tool.py"
            )
        self._training_set = training_set
        self._evaluator = Evaluator(
            execution.metrics,
            reference,
            device,
            image_shape=(channels, *training_set.size.shape),
            seed=experiment.random_seed,
            mirror=training_set.xflip,
            G=G,
            held_out=training_set.held_out(),
            **execution.metrics_kwargs,
        )

    def __call__(self, G: Any, snapshot: Path) -> Score:
        """Called by all ranks. Appends to the `metric-*.jsonl` files beside the snapshot."""
        lines = self._evaluator.evaluate(
            G, run_dir=snapshot.parent, snapshot=snapshot, labels_from=self._training_set
        )
        ranking = ((line, cost) for line in lines if (cost := headline(line)) is not None)
        first, cost = next(ranking, (lines[0], None))
        protocol = json.dumps([first.get(key) for key in ("metric", "detector", "num_gen", "reference_hash")])
        printed = [json.dumps(line) for line in lines] + [
            line["verdict"] for line in lines if "verdict" in line
        ]
        return Score(first["metric"], protocol, first["results"], cost, printed)
