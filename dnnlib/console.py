"""What a person sees of a long job: progress bars, durations, sizes, and in a notebook a live picture."""

import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

LOG_PROGRESS_SECONDS = 30


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def is_watched() -> bool:
    """Whether standard error is a screen, and not a log."""
    return sys.stderr.isatty() or in_notebook()


class LivePicture:
    """One place in a notebook's output, which shows the latest file. Elsewhere it does nothing."""

    def __init__(self) -> None:
        self._place: Any = None

    def show(self, path: Path) -> None:
        if in_notebook():
            from IPython.display import Image, display

            picture = Image(path.read_bytes())
            if self._place:
                self._place.update(picture)
            else:
                self._place = display(picture, display_id=True)


def progress_bar(description: str, total: float | None, unit: str = "img", show: bool = True) -> tqdm:
    """A bar with the time left, on standard error. In a log it updates twice a minute."""
    interval = 0.2 if is_watched() else LOG_PROGRESS_SECONDS
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        disable=not show,
        leave=False,
        mininterval=interval,
        maxinterval=LOG_PROGRESS_SECONDS,
        delay=interval,
        dynamic_ncols=True,
    )


def format_time(seconds: float) -> str:
    """The two or three leading units, as in `3m 07s` or `2d 04h 10m`."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days >= 730:
        return f"{days / 365.25:,.1f} years"
    if days:
        return f"{days}d {hour:02}h {minute:02}m"
    if hours:
        return f"{hour}h {minute:02}m {second:02}s"
    return f"{minute}m {second:02}s" if minutes else f"{second}s"


def format_bytes(count: float) -> str:
    """As in `114 GB` or `3.5 MB`."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):  # noqa: B007
        if count >= size:
            break
    return f"{count / size:,.{int(count < 10 * size)}f} {unit}"
