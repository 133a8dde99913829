"""calc_metrics.py through its command line, with small detectors."""

import json
import shutil
import statistics

import numpy as np
import pytest
import torch
from PIL import Image

from frugan.inference import drs
from frugan.inference.filtered_generator import FilteredGenerator
from metrics.samples import GeneratedImages
from tests.helpers import invoke, refusal
from tests.metrics_helpers import (
    SmallDetector,
    random_images,
    small_generator,
    use_small_detectors,
    write_images,
)
from torch_utils import pair_sheet
from training.dataset import ImageFolderDataset
from training.models.snapshots import save_snapshot
from training.networks import fastgan, stylegan2

SNAPSHOT = "run/network-snapshot-000020.safetensors"


def write_run(folder, G, **training_set_kwargs):
    (folder / SNAPSHOT).parent.mkdir(exist_ok=True)
    (folder / "run" / "training_options.json").write_text("{}")
    D = stylegan2.Discriminator(G.c_dim, G.img_resolution, G.img_channels, channel_base=256, channel_max=8)
    save_snapshot(folder / SNAPSHOT, {"G_ema": G, "D": D}, {"training_set_kwargs": training_set_kwargs})


@pytest.fixture(autouse=True)
def seen(monkeypatch, tmp_path):
    """A working folder with a run that trained on half of `reals`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FRUGAN_CACHE_DIR", str(tmp_path / "cache"))
    write_images(tmp_path / "reals", random_images(24))
    write_run(tmp_path, small_generator(), path="reals", max_size=12, xflip=True, random_seed=3)
    return use_small_detectors(monkeypatch)


def calc(flags):
    return [json.loads(line) for line in invoke("calc_metrics", *flags.split()).stdout.splitlines()]


def test_a_run_is_scored_against_its_whole_training_set(tmp_path):
    full, older, copies = calc(
        "--network=run --metrics=fid50k_full,fid50k,memorization --num-gen=20 --seed=4"
    )
    assert (full["num_gen"], full["num_real"], full["seed"]) == (20, 24, 4)
    assert full["reference_hash"] == ImageFolderDataset("reals").content_hash
    assert (full["resize"], full["reference_resized"]) == ("tensorflow-bilinear-299", False)
    assert full["snapshot_pkl"] == "network-snapshot-000020.safetensors"
    assert older["num_real"] == 48
    assert copies["reference_hash"] == ImageFolderDataset("reals", max_size=12, random_seed=3).content_hash
    assert json.loads((tmp_path / "run/metric-fid50k_full.jsonl").read_text()) == full
    assert (tmp_path / "run/memorization-000020.png").exists()
    (mirrored,) = calc(f"--network={SNAPSHOT} --metrics=fid50k_full --num-gen=20 --seed=4 --mirror=1")
    assert mirrored["results"] == full["results"]
    (unmirrored,) = calc(f"--network={SNAPSHOT} --metrics=fid50k --num-gen=20 --seed=4 --mirror=0")
    assert unmirrored["results"]["fid50k"] == full["results"]["fid50k_full"]
    assert len((tmp_path / "run/metric-fid50k.jsonl").read_text().splitlines()) == 2


def test_a_zip_of_samples_scores_as_its_network_does(tmp_path):
    write_images(
        tmp_path / "samples", GeneratedImages(small_generator(), None, 0, torch.device("cpu"))(range(30))
    )
    shutil.make_archive("samples", "zip", "samples")
    (from_zip,) = calc("--generated=samples.zip --data=reals --metrics=fid_clip")
    (from_network,) = calc("--network=run --metrics=fid_clip --num-gen=30")
    assert from_zip["results"] == pytest.approx(from_network["results"], rel=1e-6)
    assert (from_zip["num_gen"], from_zip["generated"]) == (30, "samples")


def test_a_sorted_folder_is_shuffled_before_it_is_cut_or_split(tmp_path):
    write_images(tmp_path / "sorted", np.concatenate([random_images(24), random_images(24, seed=1)]))
    (line,) = calc("--generated=sorted --data=reals --metrics=memorization --num-gen=24")
    assert 0.25 < line["results"]["memorization_copy_rate"] < 0.75


def test_repeats_give_the_mean_and_deviation_over_seeds():
    flags = "--network=run --metrics=kid50k_full --num-gen=16"
    values = [calc(f"{flags} --seed={seed}")[0]["results"]["kid50k_full"] for seed in (5, 6, 7)]
    (line,) = calc(f"{flags} --seed=5 --repeats=3")
    assert line["results"]["kid50k_full"] == pytest.approx(statistics.mean(values))
    assert line["results_std"]["kid50k_full"] == pytest.approx(np.std(values, ddof=1))
    assert line["results_each"] == {"kid50k_full": values} and len(set(values)) == 3


def test_the_picture_puts_each_copy_beside_its_original(tmp_path):
    write_images(tmp_path / "copies", random_images(24)[5:7, :, :, ::-1])
    calc("--generated=copies --data=reals --metrics=memorization --outdir=out")
    sheet = np.asarray(Image.open(tmp_path / "out/memorization-copies.png"))
    tile, gap = pair_sheet.TILE, pair_sheet.GAP
    tiles = [sheet[gap : gap + tile, x : x + tile] for x in (gap, gap + tile, 2 * (gap + tile))]
    assert np.array_equal(tiles[0], tiles[1]) and not np.array_equal(tiles[0], tiles[2])


def test_a_reference_is_converted_only_on_request(tmp_path):
    write_images(tmp_path / "large", random_images(6, size=64))
    write_images(tmp_path / "grey", random_images(6, channels=1))
    write_images(tmp_path / "odd", random_images(6, size=40))
    for data, cause in [
        ("large", "64x64 with 3"),
        ("grey", "32x32 with 1 channel,"),
        ("odd", "multiples of 16"),
    ]:
        flags = f"--network=run --data={data} --num-gen=4"
        message = refusal("calc_metrics", *flags.split())
        assert cause in message and "--resize" in message
        assert calc(f"{flags} --resize")[0]["reference_resized"] == (data != "grey")


def test_a_grey_conditional_model_takes_labels_from_its_training_set(tmp_path):
    for name in "ab":
        write_images(tmp_path / "classes" / name, random_images(3, channels=1))
    write_images(tmp_path / "unlabelled", random_images(5, channels=1))
    write_run(tmp_path, small_generator(channels=1, c_dim=2), path="classes")
    assert calc("--network=run --metrics=fid_clip,ppl2_wend --num-gen=4")[0]["num_real"] == 6
    assert calc("--network=run --data=unlabelled --num-gen=4")[0]["num_real"] == 5
    shutil.rmtree(tmp_path / "classes")
    assert "2 classes" in refusal("calc_metrics", "--network=run", "--data=unlabelled")


def test_a_missing_training_set_matters_only_where_it_is_needed(tmp_path):
    shutil.rmtree(tmp_path / "reals")
    assert "reals is not here; name a set with --data" in refusal("calc_metrics", "--network=run")
    assert calc("--network=run --metrics=is50k --num-gen=20")[0]["num_real"] == 0


def test_fastgan_is_scored_but_has_no_path_length(tmp_path):
    write_run(tmp_path, fastgan.Generator(0, 32, 3, z_dim=16, channel_max=8), path="reals")
    assert calc("--network=run --num-gen=4")[0]["results"]["fid50k_full"] > 0
    assert "needs a mapping network" in refusal("calc_metrics", "--network=run", "--metrics=ppl2_wend")


def test_running_out_of_memory_names_the_flag_to_lower(monkeypatch):
    def exhausted(self, images):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(SmallDetector, "forward", exhausted)
    assert "try --batch=16" in refusal("calc_metrics", "--network=run", "--verbose=0")


def test_drs_changes_the_samples_whatever_the_batch():
    flags = "--network=run --num-gen=20 --drs --drs-burn-in=32 --drs-percentile=60"
    (plain,), (first,), (second,) = (
        calc("--network=run --num-gen=20"),
        calc(flags),
        calc(f"{flags} --batch=3"),
    )
    assert (first["drs_percentile"], first["drs_burn_in"]) == (60, 32)
    assert first["results"] == pytest.approx(second["results"], rel=1e-5)
    assert first["results"] != pytest.approx(plain["results"], rel=1e-3)


def test_drs_keeps_what_the_discriminator_likes_in_any_order():
    def likes_red(images, c):
        return 30 * images[:, 0].mean((1, 2))[:, None]

    likes_red.c_dim, cpu = 0, torch.device("cpu")
    G = FilteredGenerator(small_generator(), drs.RejectionSampler(likes_red))
    G.calibrate(None, 128, cpu)
    kept, plain = (GeneratedImages(network, None, 0, cpu)(range(32)) for network in (G, G.G))
    redness = plain[:, 0].float().mean((1, 2))
    assert kept[:, 0].float().mean() > redness.mean() + 0.5 * redness.std()
    assert torch.equal(GeneratedImages(G, None, 0, cpu)([20]), kept[[20]])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--network=run --metrics=fid50k_ful", "did you mean fid50k_full?"),
        ("--network=run --metrics=is50k,is50k", "listed twice"),
        ("--network=run --metrics=none", "names no metric"),
        ("", "either --network or --generated"),
        ("--network=run --generated=reals", "either --network or --generated"),
        ("--generated=reals", "needs a reference set"),
        ("--generated=reals --data=reals --num-gen=25", "more than the 24"),
        ("--generated=reals --data=reals --repeats=2", "--repeats needs --network"),
        ("--generated=reals --metrics=ppl2_wend", "cannot have --generated"),
        ("--generated=reals --data=few --metrics=pr50k3_full", "at least 4 reference images, and has 3"),
        ("--generated=few --metrics=is50k", "at least 20 generated images, and has 3"),
        ("--generated=reals --data=reals --drs", "--drs needs --network"),
        (f"--network={SNAPSHOT} --num-gen=1", "at least 2 generated"),
        (f"--network={SNAPSHOT} --metrics=is50k --data=reals", "--data has no effect"),
        (f"--network={SNAPSHOT} --outdir=reals/0000.png/out", "cannot create"),
        ("--network=run --dinov2=small", "--dinov2 has no effect"),
        ("--network=run --resize", "--resize needs"),
        ("--network=run --drs-burn-in=5", "need --drs"),
        ("--network=run --prefetch", "--prefetch only downloads"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, seen, flags, cause):
    write_images(tmp_path / "few", random_images(3))
    assert cause in refusal("calc_metrics", *flags.split())
    assert not seen
