"""Tables, their rows and their data sets, read from TOML files."""

import re
import shlex
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnnlib import UserError
from dnnlib.cli import LARGEST
from dnnlib.util import user_path
from training.presets import PRESETS, Preset

RECIPES = Path(__file__).parent / "recipes"
DATASETS_FILE = RECIPES / "datasets.toml"
COUNTS = ("--batch", "--gpus", "--batch-gpu", "--reject-group", "--resolution")
MOST_RUNS = 1000
TEXT_KEYS = {"id", "name", "title", "recipe", "extends", "flags", "score"}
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
    train: Flags
    score: Flags  # For calc_metrics.py. Empty if the table only reads the training log.
    published: dict[tuple[str, str], float]  # By quantity and data set.

    @property
    def preset(self) -> Preset:
        return PRESETS[self.train.get("--cfg") or "auto"]

    @property
    def as_published(self) -> Flags:
        """`train`, and the preset's half-life where `train.py` would ramp it up and the papers do not."""
        return (
            self.train
            if self.preset.always_ramps
            else {"--ema-kimg": f"{self.preset.ema_kimg:g}"} | self.train
        )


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
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _allow(document, "the file", "flags", "choices", "recipes", "tables")
        known = _known_datasets()
        return [_table(name, entry, document, known, path) for name, entry in document["tables"].items()]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except KeyError as error:
        raise UserError(f"{path} lacks {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a valid recipe file: {error}") from error


def _known_datasets() -> dict[str, DataSet]:
    document = tomllib.loads(DATASETS_FILE.read_text(encoding="utf-8"))
    return {
        name: DataSet(name, **{"file": name} | entry | {"source": document["sources"][entry["source"]]})
        for name, entry in document["datasets"].items()
    }


def _table(
    name: str, entry: dict[str, Any], document: dict[str, Any], known: dict[str, DataSet], path: Path
) -> Table:
    _allow(entry, name, "title", "datasets", "runs", "score", "quantities", "choices", "rows")
    for key, kind in (("datasets", list), ("rows", list), ("quantities", dict)):
        if not (isinstance(entry[key], kind) and entry[key]):
            raise ValueError(
                f"the {key} of {name} must be a {'list' if kind is list else 'table'}, not empty"
            )
    if not isinstance(entry.get("choices", []), list):
        raise ValueError(f"the choices of {name} must be a list")
    if not isinstance(runs := entry.get("runs", 1), int) or not 1 <= runs <= MOST_RUNS:
        raise ValueError(f"the runs of {name} must be a whole number from 1 to {MOST_RUNS:,}")
    rows = [_row(row, entry, document) for row in entry["rows"]]
    if len({row.id for row in rows}) < len(rows):
        raise ValueError(f"two rows of {name} have one recipe; give one of them an id")
    if any(not text.isprintable() for text in (name, *(row.id for row in rows))) or ".toml" in name:
        raise ValueError(
            f"the name of {name!r} and its rows' ids must be printable, and the name cannot hold .toml"
        )
    _require_folder_names([*entry["datasets"], *(row.recipe for row in rows)])
    return Table(
        name=name,
        address=name if path.parent == RECIPES else f"{path}:{name}",
        collection=path.stem,
        title=entry.get("title", name),
        datasets=[known.get(each) or DataSet(each, each) for each in entry["datasets"]],
        runs=runs,
        quantities=dict(entry["quantities"]),
        rows=rows,
        choices=[*entry.get("choices", []), *document.get("choices", [])],
    )


def _row(entry: dict[str, Any], table: dict[str, Any], document: dict[str, Any]) -> Row:
    _allow(entry, "a row", "recipe", "id", "name", "score", "published")
    lineage, train = [entry["recipe"]], parse_flags(document.get("flags", ""))
    while parent := document["recipes"][lineage[0]].get("extends"):
        if parent in lineage:
            raise ValueError(f"the recipe {parent} extends itself")
        lineage.insert(0, parent)
    for name in lineage:
        recipe = document["recipes"][name]
        _allow(recipe, name, "name", "extends", "flags")
        train |= parse_flags(recipe["flags"])
    _check_flags(train, entry["recipe"])
    published = entry.get("published", {})
    _allow(published, f"what {entry['recipe']} has published", *table["quantities"])
    if any(len(values) != len(table["datasets"]) for values in published.values()):
        raise ValueError(f"{entry['recipe']} needs one published value for each data set")
    return Row(
        id=entry.get("id", entry["recipe"]),
        name=entry.get("name", recipe.get("name", entry["recipe"])),
        recipe=entry["recipe"],
        train=train,
        score=parse_flags(table.get("score", "")) | parse_flags(entry.get("score", "")),
        published={
            (quantity, dataset): float(value)
            for quantity, values in published.items()
            for dataset, value in zip(table["datasets"], values, strict=True)
        },
    )


def _allow(entry: dict[str, Any], where: str, *keys: str) -> None:
    if unknown := sorted(entry.keys() - set(keys)):
        raise ValueError(f"{where} has {unknown[0]!r}, which is none of {', '.join(keys)}")
    for key in TEXT_KEYS & entry.keys():
        if not isinstance(entry[key], str):
            raise ValueError(f"the {key} of {where} must be text in quotes")


def _check_flags(flags: Flags, recipe: str) -> None:
    """Those that are read before `train.py` sees them."""
    if taken := sorted(flags.keys() & PLACED_BY_THE_CELL):
        raise ValueError(f"{recipe} has {taken[0]}, which reproduce.py sets for each cell")
    if flags.get("--cfg", "auto") not in PRESETS:
        raise ValueError(f"the --cfg of {recipe} is none of {', '.join(PRESETS)}")
    for name, kind in (("--kimg", float), *((name, int) for name in COUNTS)):
        with suppress(ValueError):
            if 0 < kind(flags.get(name, "1") or "") <= LARGEST:
                continue
        raise ValueError(f"the {name} of {recipe} is not a number above 0 and up to {LARGEST:,}")


def _require_folder_names(names: Iterable[str]) -> None:
    for name in names:
        if name in ("", "..") or Path(name).name != name or "," in name or not name.isprintable():
            raise ValueError(
                f"{name!r} names a folder, so it cannot be a path, or hold a comma or a control character"
            )
