"""Score a trained model, or a folder of generated images."""

from typing import Any

import click

from dnnlib.cli import Command
from frugan.inference.score_flags import score_options
from metrics.registry import METRICS


@click.command(cls=Command, epilog=f"Metrics: {', '.join(METRICS)}.")
@score_options
def main(dry_run: bool, **flags: Any) -> None:
    """Score a model or a folder of images. Prints one JSON line for each metric.

    \b
    python calc_metrics.py --network=runs/00000-photos --metrics=fid5k_full,memorization
    python calc_metrics.py --generated=out --data=photos.zip --metrics=fd_dinov2
    """
    from frugan.inference.scoring import ScoreOptions, score

    checked = ScoreOptions(**flags)
    if not dry_run:
        score(checked)


if __name__ == "__main__":
    main()
