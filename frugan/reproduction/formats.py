"""Results as Markdown, CSV or LaTeX. Names stay text in each."""

import csv
import io
import re
from collections.abc import Callable

from frugan.reproduction import smoke
from frugan.reproduction.cells import Selection
from frugan.reproduction.results import Entry, entries

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}
FORMULA_STARTS = ("=", "+", "-", "@")


def markdown(selection: Selection) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))

    header, *body = ([escape(text) for text in line] for line in _grid(selection))
    lines = [f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *body)]
    title, *notes = map(escape, _captions(selection))
    return "\n".join([f"**{title}**", "", *lines, "", " ".join(notes)]) + "\n"


def latex(selection: Selection) -> str:
    def escape(text: str) -> str:
        return "".join(LATEX.get(character, character) for character in _one_line(text))

    grid = _grid(selection)
    header, *body = (" & ".join(map(escape, line)) + r" \\" for line in grid)
    title, *notes = map(escape, _captions(selection))
    lines = [r"\begin{table}", rf"\caption{{{title}. {' '.join(notes)}}}"]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(grid[0]) - 1)}}}", r"\hline", header, r"\hline", *body]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", r"\end{table}"]) + "\n"


def comma_separated(selection: Selection) -> str:
    def escape(text: str) -> str:
        return "'" * text.lstrip().startswith(FORMULA_STARTS) + text  # A spreadsheet would run it.

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    numbers = ("runs", "mean", "deviation", "published", "difference")
    writer.writerow(["table", "scale", "method", "dataset", "quantity", *numbers])
    for entry in (entry for row in entries(selection) for entry in row):
        names = (selection.table.name, selection.scale, entry.row.name, entry.dataset.name, entry.quantity)
        values = (getattr(entry, name) for name in numbers)
        texts = (escape(_one_line(name)) for name in names)
        writer.writerow([*texts, *("" if value is None else f"{value:.6g}" for value in values)])
    return output.getvalue()


FORMATS: dict[str, Callable[[Selection], str]] = {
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
    ]


def _grid(selection: Selection) -> list[list[str]]:
    """The header, and one line for each row, or three where the paper has values."""
    table, planned = entries(selection), len(selection.planned_seeds)
    several_sets, several_quantities = len(selection.datasets) > 1, len(selection.table.quantities) > 1
    headings = [
        " ".join(
            [entry.dataset.name] * (several_sets or not several_quantities)
            + [entry.quantity] * several_quantities
        )
        for entry in table[0]
    ]
    columns = list(zip(*table, strict=True))
    places = [_decimals(column) for column in columns]

    def line(row: list[Entry], attribute: str, sign: str = "") -> list[str]:
        values = (getattr(entry, attribute) for entry in row)
        return ["" if x is None else f"{x:{sign}.{n}f}" for x, n in zip(values, places, strict=True)]

    compared = any(entry.published is not None for row in table for entry in row)
    grid = [["Method", *[""] * compared, *headings]]
    for row in table:
        ours = [
            mean
            + f" ± {deviation}" * bool(deviation)
            + f" ({entry.runs} of {planned} runs)" * (0 < entry.runs < planned)
            for entry, mean, deviation in zip(row, line(row, "mean"), line(row, "deviation"), strict=True)
        ]
        grid.append([row[0].row.name, *["Frugan"] * compared, *ours])
        if any(entry.published is not None for entry in row):
            grid += [
                ["", "Published", *line(row, "published")],
                ["", "Difference", *line(row, "difference", "+")],
            ]
    return grid


def _decimals(column: tuple[Entry, ...]) -> int:
    """As the papers print them: two for distances, and three for shares. Thousands need none."""
    largest = max(
        (abs(x) for entry in column for x in (entry.mean, entry.published) if x is not None), default=0
    )
    return 3 if largest <= 1 else 2 if largest < 500 else 0
