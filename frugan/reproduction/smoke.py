"""A table shrunk until a CPU runs it in minutes. It shows that the machinery works, and nothing else."""

from dataclasses import replace

from frugan.reproduction.tables import Flags, Row, Table, parse_flags

LABEL = "SMOKE TEST, NOT A REPRODUCTION: tiny networks, 16 images of training and 8 samples"

TRAIN = parse_flags("--resolution=32 --batch=4 --kimg=0.016 --tick=0.008 --snap=100 --metrics=none")
SCORE = parse_flags("--metrics=fd_dinov2 --dinov2=small --num-gen=8 --repeats=2")
QUANTITIES = {"FD-DINOv2": "fd_dinov2"}
FULL_SCALE_ONLY = (
    "--batch-gpu",
    "--compile",
    "--minutes",
    "--holdout",
    "--dinov2",
    "--num-gen",
    "--metrics-data",
)


def shrink(table: Table) -> Table:
    """Scores become one cheap distance under its own name, so that none can pass for the paper's."""
    scored = any(row.score for row in table.rows)
    return replace(
        table,
        runs=min(table.runs, 2),
        quantities=QUANTITIES if scored else table.quantities,
        rows=[_shrink_row(row) for row in table.rows],
    )


def _shrink_row(row: Row) -> Row:
    train = {name: value for name, value in row.train.items() if name not in FULL_SCALE_ONLY} | TRAIN
    train |= parse_flags(row.family.smoke_flags)
    drs: Flags = {"--drs": None, "--drs-burn-in": "16"} if "--drs" in row.score else {}
    return replace(row, train=train, score=SCORE | drs if row.score else {}, published={})
