"""What each tick writes: its line, its statistics, and advice when training looks unwell."""

import time
from collections.abc import Callable

import psutil
import torch

from dnnlib.console import format_time
from torch_utils.training_stats import single
from training.run import history
from training.run.ledger import Clock
from training.run.run_folder import RunFolder
from training.step.trainer import Trainer

GIGABYTE = 2**30
SHORT_NAMES = {"Progress/dani_T": "T", "Progress/diffusion_T": "T", "Progress/reject_N": "N"}
PINNED_P = 0.999
MANY_NONFINITE = 0.1


class TickReporter:
    def __init__(self, trainer: Trainer, folder: RunFolder, clock: Clock) -> None:
        self.trainer, self.folder, self.clock = trainer, folder, clock
        self._origin: float | None = None
        self._advised: set[str] = set()

    def start_clock(self) -> None:
        self._origin = time.monotonic() - self.clock.seconds  # So that a continued run's clock goes on.
        self.begin_tick()
        self._ended = self._started

    def update_clock(self) -> None:
        if self._origin is not None:
            self.clock.seconds = time.monotonic() - self._origin

    def begin_tick(self) -> None:
        self._started, self._start_images = time.monotonic(), self.trainer.images_shown

    def count_refresh(self, seconds: float) -> None:
        """That time counts as maintenance, though it went by within the tick."""
        self._started += seconds
        self.clock.refresh_seconds = seconds

    def count_scoring(self, seconds: float) -> None:
        self.clock.scoring_seconds += seconds

    def tick_ends(self) -> bool:
        into_tick = self.trainer.images_shown - self.clock.tick_start_images
        return self.clock.tick == 0 or into_tick >= round(self.trainer.execution.kimg_per_tick * 1000)

    def end_tick(self, probe: Callable[[], dict[str, float]]) -> None:
        """All ranks call this together. `probe` gives further values, and its time counts as maintenance."""
        trainer, clock = self.trainer, self.clock
        stats = trainer.stats.take()  # Waits for the device, so it comes before the clock.
        maintenance, self._ended = self._started - self._ended, time.monotonic()
        seconds = self._ended - self._started
        self.update_clock()
        values = {
            "Progress/tick": clock.tick,
            "Progress/kimg": trainer.images_shown / 1000,
            "Timing/total_sec": clock.seconds,
            "Timing/total_hours": clock.seconds / 3600,
            "Timing/total_days": clock.seconds / 86400,
            "Timing/sec_per_tick": seconds,
            "Timing/sec_per_kimg": 1000 * seconds / (trainer.images_shown - self._start_images),
            "Timing/maintenance_sec": maintenance,
            "Resources/cpu_mem_gb": psutil.Process().memory_info().rss / GIGABYTE,
            "Resources/peak_gpu_mem_gb": self._take_peak_gpu_memory() / GIGABYTE,
        }
        values |= trainer.status() | probe()
        for phase in trainer.phases:
            if (milliseconds := phase.last_milliseconds()) is not None:
                values[f"Timing/{phase.name}"] = milliseconds
        nonfinite = stats["Progress/nonfinite_steps"]
        means = {name: summary["mean"] for name, summary in stats.items()}
        self.folder.say(_line(means | values, round(nonfinite["num"] * nonfinite["mean"])))
        self.folder.record(
            stats | {name: single(value) for name, value in values.items()}, trainer.images_shown
        )
        self._advise(values, nonfinite["mean"])
        clock.tick, clock.tick_start_images = clock.tick + 1, trainer.images_shown

    def _take_peak_gpu_memory(self) -> int:
        if self.trainer.device.type != "cuda":
            return 0
        # A replayed graph allocates nothing, so only the reserve shows what it uses.
        peak = torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        return peak

    def _advise(self, values: dict[str, float], nonfinite_share: float) -> None:
        """Each piece of advice is given when its condition begins."""
        advice = {
            "p is pinned at 1: D overfits whatever is done to its inputs. Try more images, --mirror=1, "
            "a smaller D (--cmax) or a stronger --aug": (
                self.trainer.experiment.adaptive and values["Progress/overfit_p"] >= PINNED_P
            ),
            "Many gradients are not finite, and count as zero. Try --precision=fp32, or a lower --glr "
            "and --dlr": nonfinite_share >= MANY_NONFINITE,
        }
        due = {line for line, applies in advice.items() if applies}
        for line in sorted(due - self._advised):
            self.folder.say(line)
        self._advised = due


def _line(values: dict[str, float], nonfinite_steps: int) -> str:
    fields = {
        "tick": f"{values['Progress/tick']:<5}",
        "kimg": f"{round(values['Progress/kimg'], 3):<8}",
        "time": f"{format_time(values['Timing/total_sec']):<11}",
        "sec/tick": f"{values['Timing/sec_per_tick']:<7.1f}",
        "sec/kimg": f"{values['Timing/sec_per_kimg']:<7.2f}",
        "maintenance": f"{values['Timing/maintenance_sec']:<6.1f}",
        "cpumem": f"{values['Resources/cpu_mem_gb']:<6.2f}",
        "gpumem": f"{values['Resources/peak_gpu_mem_gb']:<6.2f}",
        "augment": f"{values['Progress/augment']:.3f}",
    }
    fields |= {short: f"{values[name]:<4.0f}" for name, short in SHORT_NAMES.items() if name in values}
    if {"Loss/scores/holdout", "Loss/scores/fake"} <= values.keys():
        scores = (values[f"Loss/scores/{kind}"] for kind in ("real", "holdout", "fake"))
        fields["real/holdout/fake"] = "/".join(f"{score:+.2f}" for score in scores)
    fields |= {name: f"{value:<8.4g}" for name, value in values.items() if history.is_extra(name)}
    if nonfinite_steps:
        fields["nonfinite"] = str(nonfinite_steps)
    return " ".join(f"{name} {text}" for name, text in fields.items()).rstrip()
