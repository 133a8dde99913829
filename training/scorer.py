"""How metrics reach the training loop, which does not import them."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

from training.config import Config, Execution
from training.dataset import ImageFolderDataset


class Score(NamedTuple):
    """A snapshot's result under the first metric that ranks, and log lines for all of them."""

    metric: str
    protocol: str  # Equal for scores that can be compared.
    results: dict[str, float]
    cost: float | None  # Lower is better. None if no metric ranks.
    lines: list[str]


class Scorer(Protocol):
    @staticmethod
    def check(execution: Execution) -> None:
        """Refuse unknown metrics, quickly."""

    @staticmethod
    def prefetch(execution: Execution) -> list[Path]: ...

    def __init__(self, config: Config, training_set: ImageFolderDataset, device: Any) -> None:
        """Make every check that could fail later."""

    def __call__(self, G: Any, snapshot: Path) -> Score:
        """Called by all ranks. Appends to the `metric-*.jsonl` files beside the snapshot."""
