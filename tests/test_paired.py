"""A table's changes from its baselines."""

import csv
import io

import pytest
import scipy.stats

from frugan.reproduction.cells import Selection
from frugan.reproduction.intervals import critical_value
from frugan.reproduction.tables import find_table
from tests.helpers import invoke

RECIPES = """
[recipes]
plain = { flags = "--cfg=demo" }
more = { extends = "plain", flags = "--aug=dani" }
most = { extends = "more", flags = "--reject=qaddrs" }
[tables.t]
datasets = ["photos"]
runs = 4
quantities = { FD = "fd" }
rows = [{ recipe = "plain" }, { recipe = "more" }, { recipe = "most", baseline = "plain" }]
"""
SCORES = {"plain": [100, 200, 300, 400], "more": [90, 188, 292, 386], "most": [None, 210, 280, 401]}


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 30, 999])
def test_critical_values_are_scipys(freedom):
    assert critical_value(freedom) == pytest.approx(scipy.stats.t.ppf(0.975, freedom), rel=1e-6)


def test_changes_pair_the_seeds_that_both_rows_have(tmp_path):
    (path := tmp_path / "mine.toml").write_text(RECIPES)
    for cell in Selection.of(find_table(str(path)), "full", tmp_path).cells():
        if (score := SCORES[cell.row.id][cell.seed]) is not None:
            cell.run_dir.mkdir(parents=True)
            cell.finish({"fd": [score]}, {}, "")
    arguments = ["report", path, f"--outdir={tmp_path}"]
    lines = list(
        csv.DictReader(
            io.StringIO(invoke("reproduce", *arguments, "--format=csv", "--rows=more,most").stdout)
        )
    )
    for line, first in zip(lines, (0, 1), strict=True):
        low, high = scipy.stats.ttest_rel(
            SCORES[line["method"]][first:], SCORES["plain"][first:]
        ).confidence_interval()
        assert (float(line["change"]), float(line["margin"])) == pytest.approx(
            ((low + high) / 2, (high - low) / 2), rel=1e-5
        )
    text = invoke("reproduce", *arguments, "--each-seed").stdout
    assert (
        "| Change from plain | -11.00 (-15.11 to -6.89) |" in text and "| Seed 3 | 386.00 (-14.00) |" in text
    )
