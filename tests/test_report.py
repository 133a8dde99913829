"""report.html, its exhibits, and report.py."""

import base64
import io
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.synthetic import random_batch
from tests.builders import PROJECTED, set_p, trainer_for
from tests.helpers import invoke, refusal
from tests.metrics_helpers import random_images, use_small_detectors, write_images
from tests.train_helpers import TINY, ticks
from training.report import charts, drawing, page, probes
from training.report.exhibits import D_VIEW, Exhibit
from training.report.groups import group_runs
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


def chart_of(folder, key):
    sections = charts.sections(group_runs(read_runs([folder])))
    return next(chart for section in sections.values() for chart in section if chart.key == key)


def drawn(chart):
    drawing.draw(axes := Figure().add_subplot(), chart)
    return axes


def shown_as(tab, selector):
    """The pixels on the screen, [3, 8, 8]."""
    shot = Image.open(io.BytesIO(tab.locator(selector).screenshot())).convert("RGB")
    return np.asarray(shot.resize((8, 8), Image.Resampling.NEAREST), int).transpose(2, 0, 1)


def test_training_images_show_beside_the_run_and_not_in_a_copy_of_the_page(runs, browser, tmp_path):
    third = "#samples tr:last-child td:nth-of-type(3) .tile"
    expected = np.asarray(Image.open(runs / HOSTILE / "reals.png"))[8:16, 40:48].transpose(
        2, 0, 1
    )  # 2/12 of 128.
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
    assert tab.locator("#samples tr", has_text="the best").count() == 1
    assert (
        tab.locator("#samples tr").count()
        == len((run / "metric-fd_dinov2.jsonl").read_text().splitlines()) + 1
    )


def test_the_page_opens_with_a_row_of_samples_for_each_class(runs, browser):
    run = runs / "other"
    tab = open_page(browser, run / "report.html")
    assert tab.locator("table >> nth=0 >> th").all_inner_texts() == [HOSTILE, HOSTILE + "2"]
    reals = np.asarray(Image.open(run / "reals.png")).reshape(8, 8, 16, 8, 3).transpose(0, 2, 4, 1, 3)
    second_class = [
        (random_images(4, 8, seed=1) == real).all((1, 2, 3)).any() for real in reals.reshape(-1, 3, 8, 8)
    ]
    row, column = divmod(second_class.index(True), 16)
    sheet = np.asarray(Image.open(max(run.glob("fakes0*.png"))))
    embedded = tab.get_attribute("#latest tr:last-child img", "src").partition(",")[2]
    tile = np.asarray(Image.open(io.BytesIO(base64.b64decode(embedded))))
    assert (tile == sheet[8 * row : 8 * row + 8, 8 * column : 8 * column + 8]).all()


def test_the_ring_is_on_the_lowest_score_and_a_curve_has_each_ticks_value(runs):
    run = runs / HOSTILE
    scores = [json.loads(line)["results"]["fd_dinov2"] for line in (run / "metric-fd_dinov2.jsonl").open()]
    curve, ring = drawn(chart_of(run, "fd_dinov2")).lines
    assert (list(curve.get_ydata()), list(ring.get_ydata())) == (scores, [min(scores)])
    losses = [tick["Loss/G/loss"]["mean"] for tick in ticks(run)]
    assert len(losses) > 2 and list(drawn(chart_of(run, "Loss/G/loss")).lines[0].get_ydata()) == losses


def test_several_runs_on_one_page(runs, browser, tmp_path):
    invoke("report", runs, f"--out={tmp_path / 'both.html'}")
    headings = open_page(browser, tmp_path / "both.html").locator("#samples h3").all_inner_texts()
    assert headings[0].endswith(f"--reject-fixed=1: {HOSTILE}") and headings[1] == "--metrics=none: other"


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeds")
    data = write_images(root / "_$x^$ <b>", random_images(4, 8))
    for name, flags in {"a": [], "b": ["--glr=0.01", f"--data={data}"]}.items():
        for seed in range(3 if name == "a" else 2):
            where = f"--run-dir={root / 'runs' / f'{name}{seed}'}"
            invoke(
                "train",
                *TINY,
                *flags,
                "--kimg=0.016",
                "--tick=0.004",
                "--metrics=none",
                f"--seed={seed}",
                where,
            )
    return root / "runs"


def test_seeds_make_a_mean_and_a_band_named_by_what_differs(seeds):
    groups = group_runs(read_runs([seeds]))
    assert [len(group.runs) for group in groups] == [3, 2]
    assert set(groups[1].name.split(" --")) <= {
        "--glr=0.01",
        "glr=0.01",
        "--data=_$x^$ <b>",
        "data=_$x^$ <b>",
    }
    losses = np.array([[tick["Loss/D/loss"]["mean"] for tick in ticks(seeds / f"a{n}")] for n in range(3)])
    axes = drawn(chart_of(seeds, "Loss/D/loss"))
    assert axes.lines[0].get_ydata() == pytest.approx(losses.mean(0))
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {*losses.min(0), *losses.max(0)}


def test_a_repeat_of_one_seed_is_not_taken_for_another_seed(seeds, tmp_path):
    for name in ("before", "after"):
        shutil.copytree(seeds / "a0", tmp_path / name)
    assert [group.label for group in group_runs(read_runs([tmp_path]))] == ["after", "before"]


def test_a_seed_counts_only_where_it_has_values():
    rows = charts.over_seeds([{0: 0, 4: 8}, {1: 4, 2: float("nan"), 3: 2}])
    assert rows.tolist() == [[0, 1, 3, 4], [0, 3, 4, 8], [0, 2, 2, 8], [0, 4, 6, 8]]


@pytest.mark.parametrize(("kind", "start"), [("pdf", b"%PDF"), ("png", b"\x89PNG"), ("svg", b"<?xml")])
def test_a_figure_replaces_only_its_like(seeds, tmp_path, kind, start):
    out = tmp_path / f"curves.{kind}"
    for _ in range(2):
        invoke("report", seeds, f"--out={out}", "--curves=Loss/D/loss")
    assert out.read_bytes().startswith(start)
    if kind == "svg":
        words = " ".join(ElementTree.parse(out).getroot().itertext())
        assert (
            "D's loss" in words and "G's loss" not in words and "_$x^$ <b>" in words and "(3 seeds)" in words
        )
    out.write_bytes(start + b" of the user's")
    assert "not replaced" in refusal("report", seeds, f"--out={out}")
    assert "choose from Loss/scores," in refusal(
        "report", seeds, f"--out={tmp_path / 'x.png'}", "--curves=fid"
    )


def test_a_later_score_on_fresh_samples_gets_a_line_of_its_own(runs, tmp_path):
    run = shutil.copytree(runs / HOSTILE, tmp_path / "run")
    lines = [json.loads(line) for line in (run / "metric-fd_dinov2.jsonl").open()]
    (run / "again").mkdir()
    (run / "again" / "metric-fd_dinov2.jsonl").write_text(json.dumps(lines[-1] | {"seed": 7}) + "\n")
    series = chart_of(run, "fd_dinov2").series
    assert [(each.label, each.rows.shape[1]) for each in series] == [("", len(lines)), ("seed 7", 1)]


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


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(), min_size=1, max_size=6), st.integers(1, 100), st.booleans())
def test_any_values_stay_inside_the_frame(values, repeats, log):
    rows = charts.over_seeds([dict(enumerate(values * repeats))], charts.MOST_POINTS)
    assert (rows.size == 0) == (not (np.abs(values) < charts.LARGEST).any())
    if rows.size:
        chart = charts.Chart("", "", [charts.Series(0, rows)], may_be_log=log)
        low, high = drawn(chart).get_ylim()
        assert rows.shape[1] <= charts.MOST_POINTS and low <= rows[1].min() <= rows[1].max() <= high
        assert drawing.panel(chart).startswith(b"<?xml")
