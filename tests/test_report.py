"""report.html, its exhibits, and report.py."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from benchmarks.synthetic import random_batch
from tests.builders import PROJECTED, set_p, trainer_for
from tests.helpers import invoke, refusal
from tests.metrics_helpers import random_images, use_small_detectors, write_images
from tests.train_helpers import TINY, ticks
from training.report import charts, page, probes
from training.report.exhibits import D_VIEW, Exhibit
from training.report.page import _metric_charts
from training.report.runs import read_runs

HOSTILE = "<img src=x onerror=document.title='run'>&amp;{{7*7}}\"é"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs, with markup in the names of the run, the data, a class and the files."""
    root = tmp_path_factory.mktemp("report")
    for seed, label in enumerate((HOSTILE, HOSTILE + "2")):
        folder = write_images(root / f"data{HOSTILE}" / label, random_images(4, 8, seed=seed))
        for path in folder.iterdir():
            path.rename(path.with_stem(f"<b>{path.stem}"))
    flags = [*TINY, f"--data={root / f'data{HOSTILE}'}", "--cond=1", "--kimg=0.1", "--tick=0.02", "--snap=2"]
    with pytest.MonkeyPatch.context() as patch:
        use_small_detectors(patch)
        scored = ["--metrics=fd_dinov2,memorization", "--num-gen=8", "--reject-fixed=1"]
        invoke("train", *flags, *scored, f"--run-dir={root / 'runs' / HOSTILE}")
    invoke("train", *flags, "--metrics=none", "--seed=1", f"--run-dir={root / 'runs' / 'other'}")
    return root / "runs"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def open_page(browser, path):
    """Fails on any error, and on any request that leaves the page's folder."""
    tab, trouble, allowed = browser.new_page(), [], ("data:", path.parent.as_uri().partition("%")[0])
    tab.on("request", lambda request: request.url.startswith(allowed) or trouble.append(request))
    tab.on("console", trouble.append)
    tab.goto(path.as_uri())
    assert trouble == []
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return tab


def shown_as(tab, selector):
    """The pixels on the screen, [3, 8, 8]."""
    shot = Image.open(io.BytesIO(tab.locator(selector).screenshot())).convert("RGB")
    return np.asarray(shot.resize((8, 8), Image.Resampling.NEAREST), int).transpose(2, 0, 1)


def test_training_images_show_beside_the_run_and_not_in_a_copy_of_the_page(runs, browser, tmp_path):
    third = "#samples tr:last-child td:nth-of-type(3) .tile"
    expected = np.asarray(Image.open(runs / HOSTILE / "reals.png"))[:8, 16:24].transpose(2, 0, 1)
    assert np.abs(shown_as(open_page(browser, runs / HOSTILE / "report.html"), third) - expected).mean() < 15
    alone = browser.new_page()
    alone.goto(shutil.copy(runs / HOSTILE / "report.html", tmp_path / "moved.html").as_uri())
    assert shown_as(alone, third).std() < 1
    loaded = "all => all.map(row => [...row.querySelectorAll('img')].some(image => image.naturalWidth))"
    assert alone.locator("#view tr, #nearest").evaluate_all(loaded) == [False, False, True]
    assert alone.locator("#samples tr").evaluate_all(loaded)[-2:] == [True, False]


def test_the_page_of_a_run_in_a_browser(runs, browser):
    run = runs / HOSTILE
    tab = open_page(browser, run / "report.html")
    assert tab.title() == tab.inner_text("h1") == HOSTILE
    assert HOSTILE in tab.inner_text("#view") and "samples" in tab.inner_text("#nearest p >> nth=0")
    titles = " ".join(tab.locator("figcaption").all_inner_texts())
    for expected in ("D's scores", "η,", "p,", "T,", "N,", "G's loss", "fd_dinov2", "memorization_copy_rate"):
        assert expected in titles
    assert tab.locator("#view .marked").count() == 2  # N is fixed at 1, on each side.
    assert tab.locator("#nearest .pairs").count() == 2

    # The ring is on the lowest score, and the curve of G's loss has each tick's value.
    scores = [json.loads(line)["results"]["fd_dinov2"] for line in (run / "metric-fd_dinov2.jsonl").open()]
    dots = tab.locator("svg[aria-label=fd_dinov2] circle")
    assert [dot.get_attribute("class") == "best" for dot in dots.all()] == [x == min(scores) for x in scores]
    assert tab.locator("#samples tr", has_text="the best").count() == 1
    assert tab.locator("#samples tr").count() == len(scores) + 1
    curve = tab.locator("""svg[aria-label^="G's loss"] polyline""")
    heights = curve.evaluate("line => [...line.points].map(point => point.y)")
    losses = [tick["Loss/G/loss"]["mean"] for tick in ticks(run)]
    assert len(losses) > 2 and np.corrcoef(heights, losses)[0, 1] < -0.999


def test_several_runs_on_one_page(runs, browser, tmp_path):
    invoke("report", runs, f"--out={tmp_path / 'both.html'}")
    tab = open_page(browser, tmp_path / "both.html")
    assert tab.locator("#samples h3").all_inner_texts() == [HOSTILE, "other"]
    colours = tab.locator("svg[aria-label^='p,'] g").evaluate_all(
        "all => all.map(g => g.getAttribute('stroke'))"
    )
    assert len(set(colours)) == 2


def test_a_later_score_on_fresh_samples_gets_a_line_of_its_own(runs, tmp_path):
    run = shutil.copytree(runs / HOSTILE, tmp_path / "run")
    lines = [json.loads(line) for line in (run / "metric-fd_dinov2.jsonl").open()]
    (run / "again").mkdir()
    (run / "again" / "metric-fd_dinov2.jsonl").write_text(json.dumps(lines[-1] | {"seed": 7}) + "\n")
    (chart,) = (each for each in _metric_charts(read_runs([run])) if each.title == "fd_dinov2")
    assert [(each.label, len(each.points)) for each in chart.series] == [("", len(lines)), ("seed 7", 1)]


def test_names_stay_text(runs):
    text = (runs / HOSTILE / "report.html").read_text()
    assert "&lt;img src=x" in text and "<img src=x" not in text and "<b>0" not in text


def test_bad_folders_are_refused_and_a_line_being_written_is_not(runs, tmp_path):
    out = f"--out={tmp_path / 'page.html'}"
    assert "no training_options.json" in refusal("report", tmp_path, out)
    run = shutil.copytree(runs / "other", tmp_path / "run")
    assert "must end in .html" in refusal("report", run, f"--out={run / 'stats.jsonl'}")
    assert "cannot write" in refusal("report", run, f"--out={tmp_path / 'nowhere' / 'page.html'}")
    with (run / "stats.jsonl").open("a") as log:
        log.write('{"Progress/ki')
    invoke("report", run, out)
    with (run / "stats.jsonl").open("a") as log:
        log.write("\n")
    assert f"line {len(ticks(runs / 'other')) + 1} of" in refusal("report", run, out)


def test_a_failing_page_does_not_end_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda *_: 1 / 0)
    output = invoke("train", *TINY, "--kimg=0.008", f"--run-dir={tmp_path}").stdout
    assert "Writing report.html failed, and training goes on" in output and "Finished" in output


@pytest.mark.parametrize("backbone", [{}, PROJECTED])
def test_the_view_marks_the_best_reals_and_worst_fakes_and_leaves_no_trace(backbone, tmp_path):
    trainer = trainer_for(**backbone, batch=8, aug=["dani"], reject="qaddrs", reject_fixed=True)
    trainer.step(*random_batch(trainer))
    set_p(trainer, 0.8)
    before = {name: tensor.clone() for name, tensor in trainer.tensors().items()}
    probes.discriminator_view(trainer, []).save(tmp_path / D_VIEW)
    assert all(torch.equal(tensor, before[name]) for name, tensor in trainer.tensors().items())
    strips = Exhibit.load(tmp_path / D_VIEW).strips
    assert len(strips) == (4 if backbone else 2)
    reals, fakes = (strip for strip in strips if strip.captions)
    assert reals.marks == fakes.marks[::-1] == ["rejected"] * 2 + [""] * 6
    assert list(map(float, reals.captions)) == sorted(map(float, reals.captions), reverse=True)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(width=32), min_size=1, max_size=6), st.integers(1, 100), st.booleans())
def test_any_values_stay_inside_the_frame(values, repeats, log):
    chart = charts.chart("", [charts.Series("", 0, list(enumerate(values * repeats)))], log=log)
    assert (chart is None) == (not np.isfinite(values).any())
    if chart:
        assert len(chart.series[0].points) <= charts.MOST_POINTS and 1 <= len(chart.y.ticks()) <= 8
        for value in (*(y for _, y in chart.series[0].points), *chart.y.ticks()):
            assert charts.TOP <= chart.y(value) <= charts.BOTTOM
