"""Tables, their rows and their data sets, read from TOML files."""

import re
import shlex
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dnnlib import UserError
from dnnlib.flags import LARGEST
from dnnlib.paths import user_path
from dnnlib.sizes import Size
from frugan.reproduction import recipe_files
from frugan.reproduction.recipe_files import RecipeFile, RowEntry, TableEntry
from training.families import by_preset
from training.families.family import Family, Preset
from training.settings import own_code, own_names
from training.settings.own_source import Sources

RECIPES = Path(__file__).parent / "recipes"
DATASETS_FILE = RECIPES / "datasets.toml"
COUNTS = ("--batch", "--gpus", "--batch-gpu", "--reject-group")
PLACED_BY_THE_CELL = {"--data", "--seed", "--run-dir", "--outdir"}

Flags = dict[str, str | None]  # "--batch" → "4". A switch has None.


def parse_flags(text: str) -> Flags:
    flags: Flags = {}
    for word in shlex.split(text):
        name, equals, value = word.partition("=")
        if not name.startswith("--"):
            raise ValueError(f"{word!r} is not a flag; write each as --name=value")
        flags[name] = value if equals else None
    return flags


def spell_flags(flags: Flags) -> list[str]:
    return [name if value is None else f"{name}={value}" for name, value in flags.items()]


def own_sources(flags: Flags) -> list[Sources]:
    names = [name for flag in ("--aug", "--loss") for name in own_names.split(flags.get(flag) or "")]
    return [own_code.sources(name) for name in names if own_names.is_own(name)]


@dataclass(frozen=True)
class DataSet:
    name: str
    file: str  # Under the data root: a folder, or a zip with that stem.
    source: str = ""  # Where to get it, and how to prepare it.
    images: int | None = None
    side: int | None = None
    subset: int | None = None


@dataclass(frozen=True)
class Row:
    id: str
    name: str
    recipe: str  # Rows with one recipe share their runs, also between the tables of a file.
    baseline: str | None  # The id of the row that it is compared with.
    train: Flags
    score: Flags  # For calc_metrics.py. Empty if the table only reads the training log.
    published: dict[tuple[str, str], float]  # By quantity and data set.

    @property
    def family(self) -> Family[Any]:
        return by_preset()[self.train.get("--cfg") or "auto"]

    @property
    def preset(self) -> Preset:
        return self.family.presets[self.train.get("--cfg") or "auto"]

    @cached_property
    def own_sources(self) -> list[Sources]:
        """As they were when this command first looked."""
        return own_sources(self.train)

    @property
    def as_published(self) -> Flags:
        """`train`, and the preset's half-life where `train.py` would ramp it up and the papers do not."""
        # A recipe trains one model on every machine.
        fixed: Flags = {} if self.train.keys() & {"--cfg", "--kimg"} else {"--cfg": "auto"}
        if not self.preset.always_ramps:
            fixed["--ema-kimg"] = f"{self.preset.ema_kimg:g}"
        return fixed | self.train


@dataclass(frozen=True)
class Table:
    name: str
    address: str  # What names it on the command line.
    collection: str  # The stem of its file.
    title: str
    datasets: list[DataSet]
    runs: int
    quantities: dict[str, str]  # Heading → key in a cell's result.
    rows: list[Row]
    choices: list[str]


def built_in_tables() -> dict[str, Table]:
    files = sorted(set(RECIPES.glob("*.toml")) - {DATASETS_FILE})
    return {table.name: table for path in files for table in _read(path)}


def find_table(address: str) -> Table:
    """A built-in table's name, or `FILE.toml:NAME`, where a file with one table needs no name."""
    if own := re.fullmatch(r"(.*\.toml)(?::(.*))?", address, re.DOTALL):
        tables = {table.name: table for table in _read(user_path(own[1]).absolute())}
        name = own[2] or (next(iter(tables)) if len(tables) == 1 else "")
    else:
        tables, name = built_in_tables(), address
    if name not in tables:
        raise UserError(f"{address} is not a table; choose from {', '.join(tables)}")
    return tables[name]


def _read(path: Path) -> list[Table]:
    document, known = recipe_files.read(path), _known_datasets()
    try:
        return [_table(name, entry, document, known, path) for name, entry in document.tables.items()]
    except ValueError as error:
        raise UserError(f"{path} is not a valid recipe file: {error}") from error


def _known_datasets() -> dict[str, DataSet]:
    document = tomllib.loads(DATASETS_FILE.read_text(encoding="utf-8"))
    return {
        name: DataSet(name, **{"file": name} | entry | {"source": document["sources"][entry["source"]]})
        for name, entry in document["datasets"].items()
    }


def _table(
    name: str, entry: TableEntry, document: RecipeFile, known: dict[str, DataSet], path: Path
) -> Table:
    rows = [_row(row, entry, document) for row in entry.rows]
    if len({row.id for row in rows}) < len(rows):
        raise ValueError(f"two rows of {name} have one recipe; give one of them an id")
    return Table(
        name=name,
        address=name if path.parent == RECIPES else f"{path}:{name}",
        collection=path.stem,
        title=entry.title or name,
        datasets=[known.get(each) or DataSet(each, each) for each in entry.datasets],
        runs=entry.runs,
        quantities=entry.quantities,
        rows=rows,
        choices=[*entry.choices, *document.choices],
    )


def _row(entry: RowEntry, table: TableEntry, document: RecipeFile) -> Row:
    lineage: dict[str, Flags] = {}
    name: str | None = entry.recipe
    while name is not None:
        if name in lineage or name not in document.recipes:
            raise ValueError(
                f"the recipe {name} extends itself" if name in lineage else f"it lacks the recipe {name!r}"
            )
        lineage[name], name = parse_flags(document.recipes[name].flags), document.recipes[name].extends
    train = parse_flags(document.flags)
    for flags in reversed(lineage.values()):
        train |= flags
    _check_flags(train, entry.recipe)
    for quantity, values in entry.published.items():
        if quantity not in table.quantities or len(values) != len(table.datasets):
            raise ValueError(
                f"{entry.recipe} needs one published value for each data set, under one of the quantities"
            )
    return Row(
        id=entry.id or entry.recipe,
        name=entry.name or document.recipes[entry.recipe].name or entry.recipe,
        recipe=entry.recipe,
        baseline=_baseline(entry, list(lineage), table),
        train=train,
        score=parse_flags(table.score) | parse_flags(entry.score),
        published={
            (quantity, dataset): value
            for quantity, values in entry.published.items()
            for dataset, value in zip(table.datasets, values, strict=True)
        },
    )


def _baseline(entry: RowEntry, lineage: list[str], table: TableEntry) -> str | None:
    """Unless it is given: the first row with the same recipe, or else with the nearest that it extends."""
    if entry.baseline is not None:
        if entry.baseline not in (row.id or row.recipe for row in table.rows if row is not entry):
            raise ValueError(
                f"the baseline {entry.baseline!r} of {entry.recipe} is no other row of its table"
            )
        return entry.baseline
    firsts = (next((row for row in table.rows if row.recipe == recipe), entry) for recipe in lineage)
    return next((row.id or row.recipe for row in firsts if row is not entry), None)


def _check_flags(flags: Flags, recipe: str) -> None:
    """Those that are read before `train.py` sees them."""
    if taken := sorted(flags.keys() & PLACED_BY_THE_CELL):
        raise ValueError(f"{recipe} has {taken[0]}, which reproduce.py sets for each cell")
    if flags.get("--cfg", "auto") not in by_preset():
        raise ValueError(f"the --cfg of {recipe} is none of {', '.join(by_preset())}")
    if min(Size.of(flags.get("--resolution", 1) or "")) == 0:
        raise ValueError(f"the --resolution of {recipe} has a side of 0")
    for name, kind in (("--kimg", float), ("--minutes", float), *((name, int) for name in COUNTS)):
        with suppress(ValueError):
            if 0 < kind(flags.get(name, "1") or "") <= LARGEST:
                continue
        raise ValueError(f"the {name} of {recipe} is not a number above 0 and up to {LARGEST:,}")
