"""The form of a recipe file."""

import tomllib
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from dnnlib import UserError

MOST_RUNS = 1000


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it must be printable")
    return text


def _table_name(name: str) -> str:
    if ".toml" in name:
        raise ValueError("a table's name cannot hold .toml")
    return _printable(name)


def _folder_name(name: str) -> str:
    if name in ("", "..") or Path(name).name != name or "," in name or not name.isprintable():
        raise ValueError(
            f"{name!r} names a folder, so it cannot be a path, or hold a comma or a control character"
        )
    return name


FolderName = Annotated[str, AfterValidator(_folder_name)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class RecipeEntry(_Entry):
    flags: str
    name: str | None = None
    extends: str | None = None


class RowEntry(_Entry):
    recipe: FolderName
    id: Annotated[str, AfterValidator(_printable)] | None = None
    name: str | None = None
    baseline: str | None = None
    score: str = ""
    published: dict[str, list[float]] = {}


class TableEntry(_Entry):
    datasets: list[FolderName] = Field(min_length=1)
    quantities: dict[str, str] = Field(min_length=1)
    rows: list[RowEntry] = Field(min_length=1)
    title: str | None = None
    runs: int = Field(1, ge=1, le=MOST_RUNS)
    score: str = ""
    choices: list[str] = []


class RecipeFile(_Entry):
    recipes: dict[str, RecipeEntry]
    tables: dict[Annotated[str, AfterValidator(_table_name)], TableEntry]
    flags: str = ""
    choices: list[str] = []


def read(path: Path) -> RecipeFile:
    try:
        return RecipeFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        # A misspelt key is also a missing one, and the first says more.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        place, cause = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        cause = "there is no such key" if fault["type"] == "extra_forbidden" else cause
        raise UserError(
            f"{path} is not a valid recipe file: at {place!r}, {cause[0].lower()}{cause[1:]}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a valid recipe file: {error}") from error
