"""Fit `--gpus` and `--batch-gpu` to a recipe, so that they change how fast it trains and nothing else."""

from dnnlib import UserError
from dnnlib.sizes import Size
from frugan.reproduction.tables import Flags, Row
from training.settings.options import resolve_execution

USUAL_RESOLUTION = 256


def fit(row: Row, machine: Flags) -> Flags:
    """Samples act on each other within a BatchNorm batch, a deviation group and QADDRS's ranking.

    Each of these keeps the size that the recipe alone gives it, so the two flags are upper limits.
    """
    flags = {name: value for name, value in machine.items() if name not in row.train}
    offered, limit = (int(flags.pop(name, None) or 0) for name in ("--gpus", "--batch-gpu"))
    cfg = row.train.get("--cfg") or "auto"
    if cfg == "auto":  # Its batch, γ and half-life follow the processes, and its batch the resolution too.
        offered = 0
        if limit and not row.train.keys() & {"--batch", "--resolution"}:
            raise UserError(f"--batch-gpu needs the recipe {row.recipe} to give --batch or --resolution")
    if not (offered or limit):
        return flags

    def own(name: str) -> int:
        return int(row.train.get(name) or 0)

    resolution, ranks = Size.of(row.train.get("--resolution") or USUAL_RESOLUTION).level, own("--gpus") or 1
    preset = row.family.preset(cfg, resolution, ranks)
    given = {"cfg": cfg, "batch": own("--batch"), "batch_gpu": own("--batch-gpu")}
    alone = resolve_execution(
        {key: value for key, value in given.items() if value}, resolution, ranks
    ).batch_gpu
    batch, rejects = own("--batch") or preset.batch, row.train.get("--reject", "none") != "none"
    ranked = (own("--reject-group") or alone * ranks) if rejects else 1

    def coupled(size: int) -> int:
        return row.family.coupled(preset, size)

    for processes in range(min(offered, batch), 0, -1) if offered else [ranks]:
        for size in [alone] if own("--batch-gpu") else range(min(limit or alone, batch), 0, -1):
            at_once = processes * size
            if batch % at_once == 0 and at_once % ranked == 0 and coupled(size) == coupled(alone):
                fitted: Flags = {"--gpus": str(processes), "--batch-gpu": str(size)}
                if rejects and at_once != ranked:
                    fitted["--reject-group"] = str(ranked)
                return flags | {name: value for name, value in fitted.items() if name not in row.train}
    raise UserError(
        f"--batch-gpu={limit} would change what {row.name} trains, since {max(coupled(alone), ranked)} "
        "of its samples act on each other in a pass; raise it, or put the flag in a recipe of your own"
    )
