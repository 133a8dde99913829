"""What a training state records besides tensors. Each part has one owner, which alone changes it."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from dnnlib.outputs import SNAPSHOT_PREFIX
from training.run import history


@dataclass
class Clock:
    """`TickReporter`'s."""

    tick: int = 0  # The next to be written.
    tick_start_images: int = 0
    seconds: float = 0.0
    scoring_seconds: float = 0.0  # Of those.
    refresh_seconds: float = 0.0  # How long the last snapshot, with its state and report, took to write.


@dataclass
class Shelf:
    """`SnapshotKeeper`'s."""

    last_snapshot: str | None = None  # Of those that stay.
    interims: list[str] = field(default_factory=list)  # The other snapshots that may be on disk.
    interim_is_newest: bool = False
    unscored: bool = False  # The last snapshot still awaits its metrics.
    bests: dict[str, dict[str, Any]] = field(default_factory=dict)  # By protocol, the latest last.

    @property
    def best(self) -> dict[str, Any] | None:
        return next(reversed(self.bests.values()), None)

    @property
    def newest_snapshot(self) -> str | None:
        return self.interims[-1] if self.interim_is_newest else self.last_snapshot

    def is_settled(self, snapshot: str) -> bool:
        """Whether training is done with this snapshot, and will not write or score it again."""
        if snapshot in self.interims or not snapshot.startswith(SNAPSHOT_PREFIX):
            return True
        return snapshot < (self.last_snapshot or "") or (snapshot == self.last_snapshot and not self.unscored)


@dataclass(frozen=True)
class Ledger:
    clock: Clock = field(default_factory=Clock)
    shelf: Shelf = field(default_factory=Shelf)
    log_lengths: dict[str, int] = field(default_factory=dict)

    def to_header(self) -> dict[str, Any]:
        return asdict(self.clock) | asdict(self.shelf) | {"log_lengths": self.log_lengths}

    @staticmethod
    def from_header(flat: dict[str, Any]) -> "Ledger":
        def part(kind: Any) -> Any:
            return kind(**{each.name: flat[each.name] for each in fields(kind) if each.name in flat})

        shelf = part(Shelf)
        # Format 1 ranked by any metric.
        shelf.bests = {
            key: best for key, best in shelf.bests.items() if not best["metric"].startswith(history.UNRANKED)
        }
        return Ledger(part(Clock), shelf, flat["log_lengths"])
