"""Every recipe, resolved by `train.py --dry-run`, against the papers' settings."""

import csv
import json
import shlex
import zipfile
from functools import cache

import pytest

import calc_metrics
from frugan.inference.scoring import ScoreOptions
from frugan.reproduction.tables import built_in_tables
from tests.helpers import invoke, shared
from tests.metrics_helpers import random_images, write_images

TABLES = built_in_tables()
PAPERS = [name for name in TABLES if name.startswith(("qaddrs", "dani"))]
TIMED = ("qaddrs-12", "dani-4")


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    """For a table: (row, data set, train.py's settings, calc_metrics.py's), from the printed commands."""
    root = tmp_path_factory.mktemp("data")
    picture = next(write_images(root / "one", random_images(1, 8)).iterdir()).read_bytes()
    sizes = {}
    for dataset in (dataset for table in TABLES.values() for dataset in table.datasets):
        sizes[dataset.file] = max(sizes.get(dataset.file, 60), dataset.subset or 0)
    for name, size in sizes.items():
        with zipfile.ZipFile(root / f"{name}.zip", "w") as archive:
            for index in range(size):
                archive.writestr(f"{index}.png", picture)

    @cache
    def dry_run(line):
        return json.JSONDecoder().raw_decode(invoke("train", *shlex.split(line)[2:], "--dry-run").stdout)[0]

    def scoring(line):
        flags = calc_metrics.main.make_context("", shlex.split(line)[2:]).params
        return ScoreOptions(**{name: value for name, value in flags.items() if name != "dry_run"})

    def resolve(name):
        script = invoke(
            "reproduce", "run", name, "-n", "--seeds=0", f"--data-root={root}", f"--outdir={root}"
        )
        blocks = [block.splitlines()[1:] for block in f"\n{script.stdout}".split("\n# ")[1:-1]]
        cells = [(row, dataset) for dataset in TABLES[name].datasets for row in TABLES[name].rows]
        return [
            (*cell, dry_run(train), scoring(*score) if score else None)
            for cell, (train, *score) in zip(cells, blocks, strict=True)
        ]

    return resolve


def test_all_tables_of_both_papers_are_there():
    assert set(PAPERS) == {*(f"qaddrs-{n}" for n in range(1, 13)), *(f"dani-{n}" for n in range(1, 7))}
    assert [TABLES[f"dani-{n}"].runs for n in range(1, 7)] == [5, 5, 5, 10, 3, 3]


@pytest.mark.parametrize("name", TABLES)
def test_each_row_trains_what_its_name_says(resolved, name):
    for row, _, options, score in resolved(name):
        assert (score is None) == (name in TIMED)
        if name not in PAPERS:
            continue
        pipes = {pipe["class_name"].rpartition(".")[2]: pipe for pipe in options["augment_kwargs"]}
        projected, released = "Projected" in row.name, "as its code runs" in row.name
        assert options["G_kind"].startswith("fastgan" if projected else "stylegan2")
        assert options["G_kwargs"].get("lite", False) == ("Lite" in row.name)
        assert options["loss_classes"][-1].endswith("InsGenLoss") == ("InsGen" in row.name)
        expected = {
            "DiffAugment": projected or "DiffAugment" in row.name,
            "AugmentPipe": "ADA" in row.name or "InsGen" in row.name or released,
            "DiffusionPipe": "Diffusion" in row.name,
            "DANIPipe": "DANI" in row.name,
        }
        assert list(pipes) == [pipe for pipe, present in expected.items() if present]
        rejection = options["loss_kwargs"].get("rejection")
        assert bool(rejection) == ("QADDRS" in row.name and "(lambda 0)" not in row.name)
        if rejection:
            assert rejection["ratio"] == float(row.name.partition("lambda ")[2].rstrip(")") or 0.25)
            assert (rejection["fixed"], rejection["by_score"]) == ("fixed N" in row.name, not released)
        if dani := pipes.get("DANIPipe"):
            assert (dani["fixed_p"] is not None) == ("fixed p" in row.name)
            assert (dani["fixed_steps"] is not None) == row.name.endswith("T)")
            constants = (0.5, 500, 0.01) if projected else (0.05, 1000, 0.02)
            assert (dani["sigma"], dani["t_max"], dani["beta_end"]) == constants
        assert (options["ada_target"], options["ada_kimg"]) == ((0.45, 100) if projected else (0.6, 500))
        assert bool(score and score.drs) == row.name.endswith("+ DRS")


@pytest.mark.parametrize("name", PAPERS)
def test_sizes_lengths_and_protocols_are_the_papers(resolved, name):
    for row, dataset, options, score in resolved(name):
        data, (family, _, size) = options["training_set_kwargs"], dataset.name.rpartition("-")
        low_shot = family not in ("ffhq", "lsun-cat")
        assert (data["resolution"], data["xflip"]) == (256, "not mirrored" not in row.name)
        assert data["max_size"] == (None if low_shot else int(size.replace("k", "000")))
        small = low_shot and row.name.startswith("StyleGAN2")
        assert options["batch_size"] == (4 if small else 64)
        if small:
            G, D = options["G_kwargs"], options["D_kwargs"]
            assert (options["G_lr"], options["loss_kwargs"]["r1_gamma"], options["ema_kimg"]) == (
                0.002,
                10,
                10,
            )
            assert (G["mapping_kwargs"]["num_layers"], D["channel_base"]) == (2, 32768)
        if "Projected" in row.name:
            assert options["batch_gpu"] == 32
        if name in TIMED:
            continue
        projected = 100_000 if name.startswith("qaddrs") else 70_000
        lengths = 2000 if small else 35_000 if "InsGen" in row.name else projected
        assert options["total_kimg"] == (lengths if low_shot else 25_000)
        assert score.data is None  # The reference is then the whole set.
        if name.startswith("qaddrs"):
            assert score.repeats == (3 if low_shot else 5)
            assert (score.metrics == ("fid5k_full", "fid50k_full") or score.num_gen == 5000) == low_shot


def test_every_published_score_is_in_its_table_and_no_other_is():
    metrics = {"FID": "fid", "CLIP-FID": "fid_clip", "Precision": "precision", "Recall": "recall"}
    with shared("published.csv").open() as file:
        paper = {(f"qaddrs-{table}", *key): float(score) for table, *key, score in list(csv.reader(file))[1:]}
    ours = {
        (table.name, metrics[quantity], row.name, dataset): score
        for table in TABLES.values()
        for row in table.rows
        for (quantity, dataset), score in row.published.items()
    }
    assert {key: ours.get(key) for key in paper} == paper
    for table, *key in ours.keys() - paper.keys():
        assert table in ("qaddrs-7", "qaddrs-10", "qaddrs-11")
        assert ours[table, *key] == paper["qaddrs-1", *key]
