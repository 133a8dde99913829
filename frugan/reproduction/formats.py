"""Results as Markdown, CSV or LaTeX. Names stay text in each."""

import csv
import io
import re
from collections.abc import Callable
from functools import partial

from frugan.reproduction import smoke
from frugan.reproduction.cells import Selection
from frugan.reproduction.results import Entry, entries

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}
PAIRED = (
    "A change is the mean difference from the baseline, seed by seed, with its 95% interval by Student's t."
)
FORMULA_STARTS = ("=", "+", "-", "@")


def markdown(selection: Selection, each_seed: bool = False) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))

    header, *body = ([escape(text) for text in line] for line in _grid(selection, each_seed))
    lines = [f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *body)]
    title, *notes = map(escape, _captions(selection))
    return "\n".join([f"**{title}**", "", *lines, "", " ".join(notes)]) + "\n"


def latex(selection: Selection, each_seed: bool = False) -> str:
    def escape(text: str) -> str:
        return "".join(LATEX.get(character, character) for character in _one_line(text))

    grid = _grid(selection, each_seed)
    header, *body = (" & ".join(map(escape, line)) + r" \\" for line in grid)
    title, *notes = map(escape, _captions(selection))
    lines = [r"\begin{table}", rf"\caption{{{title}. {' '.join(notes)}}}"]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(grid[0]) - 1)}}}", r"\hline", header, r"\hline", *body]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", r"\end{table}"]) + "\n"


def comma_separated(selection: Selection, each_seed: bool = False) -> str:
    def escape(text: str) -> str:
        return "'" * text.lstrip().startswith(FORMULA_STARTS) + text  # A spreadsheet would run it.

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    numbers = ("runs", "mean", "deviation", "published", "difference")
    paired = ["baseline", "pairs", "change", "margin", "seed"]
    writer.writerow(["table", "scale", "method", "dataset", "quantity", *numbers, *paired])

    def text(value: float | None) -> str:
        return "" if value is None else f"{value:.6g}"

    for entry in (entry for row in entries(selection) for entry in row):
        names = (selection.table.name, selection.scale, entry.row.name, entry.dataset.name, entry.quantity)
        texts = [escape(_one_line(name)) for name in names]
        baseline = escape(_one_line(entry.baseline.name)) if entry.baseline else ""
        values = (text(getattr(entry, name)) for name in numbers)
        writer.writerow(
            [*texts, *values, baseline, len(entry.changes), text(entry.change), text(entry.margin), ""]
        )
        for seed, value in entry.by_seed.items() if each_seed else ():
            change = entry.changes.get(seed)
            writer.writerow(
                [
                    *texts,
                    1,
                    text(value),
                    "",
                    "",
                    "",
                    baseline,
                    int(change is not None),
                    text(change),
                    "",
                    seed,
                ]
            )
    return output.getvalue()


FORMATS: dict[str, Callable[[Selection, bool], str]] = {
    "markdown": markdown,
    "csv": comma_separated,
    "latex": latex,
}


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _captions(selection: Selection) -> list[str]:
    """The title, and then sentences about the table."""
    table, cells = selection.table, selection.cells()
    title = f"{table.name}: {table.title}"
    if selection.scale == "smoke":
        title = f"{table.name}, {', '.join(table.quantities)}. {smoke.LABEL}"
    finished = sum(cell.result() is not None for cell in cells)
    return [
        title,
        f"{finished} of {len(cells)} cells are finished.",
        "± is the sample deviation over runs, or over the evaluations of a single run.",
        *([PAIRED] if any(entry.margin is not None for row in entries(selection) for entry in row) else []),
    ]


def _grid(selection: Selection, each_seed: bool) -> list[list[str]]:
    """The header, and for each row its means, then any published values, its change and its seeds."""
    table, planned = entries(selection), len(selection.planned_seeds)
    places = [_decimals(column) for column in zip(*table, strict=True)]

    def heading(entry: Entry) -> str:
        if len(selection.table.quantities) == 1:
            return entry.dataset.name
        return f"{entry.dataset.name} {entry.quantity}" if len(selection.datasets) > 1 else entry.quantity

    def line(row: list[Entry], text: Callable[[Entry, int], str]) -> list[str]:
        return [text(entry, decimals) for entry, decimals in zip(row, places, strict=True)]

    grid = [["Method", "", *map(heading, table[0])]]
    for row in table:
        grid.append([row[0].row.name, "Frugan", *line(row, partial(_mean, planned))])
        if any(entry.published is not None for entry in row):
            grid.append(["", "Published", *line(row, lambda entry, n: _number(entry.published, n))])
            grid.append(["", "Difference", *line(row, lambda entry, n: _number(entry.difference, n, "+"))])
        if row[0].baseline and any(entry.margin is not None for entry in row):
            grid.append(["", f"Change from {row[0].baseline.name}", *line(row, _change)])
        for seed in sorted({seed for entry in row for seed in entry.by_seed}) if each_seed else ():
            grid.append(["", f"Seed {seed}", *line(row, partial(_of_seed, seed))])
    return grid if len(grid) > len(table) + 1 else [[first, *rest] for first, _, *rest in grid]


def _number(value: float | None, decimals: int, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}.{decimals}f}"


def _mean(planned: int, entry: Entry, decimals: int) -> str:
    spread = "" if entry.deviation is None else f" ± {_number(entry.deviation, decimals)}"
    partly = f" ({entry.runs} of {planned} runs)" if 0 < entry.runs < planned else ""
    return _number(entry.mean, decimals) + spread + partly


def _change(entry: Entry, decimals: int) -> str:
    if entry.change is None or entry.margin is None:
        return ""
    mean, low, high = (_number(entry.change + side * entry.margin, decimals, "+") for side in (0, -1, 1))
    return f"{mean} ({low} to {high})"


def _of_seed(seed: int, entry: Entry, decimals: int) -> str:
    change = f" ({_number(entry.changes[seed], decimals, '+')})" if seed in entry.changes else ""
    return _number(entry.by_seed.get(seed), decimals) + change


def _decimals(column: tuple[Entry, ...]) -> int:
    """As the papers print them: two for distances, and three for shares. Thousands need none."""
    largest = max(
        (abs(x) for entry in column for x in (entry.mean, entry.published) if x is not None), default=0
    )
    return 5 if 0 < largest < 0.01 else 3 if largest <= 1 else 2 if largest < 500 else 0
