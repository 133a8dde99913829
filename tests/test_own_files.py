"""Frugan replaces only what it wrote, reads none of it as data, and shares nothing private."""

import base64
import errno
import io
import json
import os
import re
import shutil
import stat
import subprocess
import zipfile
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from dnnlib.addresses import without_secrets
from tests.helpers import invoke, refusal
from tests.metrics_helpers import random_images, use_small_detectors, write_images
from tests.model_helpers import saved_stylegan2, serving
from tests.train_helpers import TINY
from training.dataset import ImageFolderDataset

BRIEF = [*TINY, "--kimg=0.008", "--metrics=none"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    use_small_detectors(monkeypatch)
    write_images(tmp_path / "photos", random_images(6, 16))
    saved_stylegan2(tmp_path)
    saved_stylegan2(tmp_path, ["cat", "big dog"], "classes.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()}


MODEL = "--network=model.safetensors"
GENERATE = f"generate {MODEL} --seeds=0-1 --outdir=mine --grid"
SCORE = "calc_metrics --generated=photos --data=photos --metrics=memorization --outdir=mine"
PROJECT = f"projector {MODEL} --target=photos/0000.png --outdir=mine --num-steps=2"
WRITERS = {
    "seed0001.png": GENERATE,
    "grid.png": GENERATE,
    "video.mp4": f"{GENERATE} --video --frames=2",
    "walk.gif": f"{GENERATE} --video=walk.gif --frames=2",
    "1-2.png": f"style_mixing {MODEL} --rows=1 --cols=2 --outdir=mine",
    "target.png": PROJECT,
    "projected_w.npz": PROJECT,
    "photos.zip": f"export {MODEL} --out=mine/photos.zip --format=pkl",
    "model.pkl": f"export {MODEL} --out=mine/model.pkl",
    "set.zip": "dataset_tool --source=photos --dest=mine/set.zip",
    "memorization-photos.png": SCORE,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_command_replaces_its_own_file_and_no_other(name, tmp_path):
    for _ in range(2):
        invoke(*WRITERS[name].split())
    # The user's archive of that very file, which holds its mark.
    with zipfile.ZipFile(archived := io.BytesIO(), "w") as archive:
        archive.write(tmp_path / "mine" / name)
    for theirs in (archived.getvalue(), (tmp_path / "photos/0000.png").read_bytes()):
        shutil.rmtree("mine")
        (tmp_path / "mine").mkdir()
        (tmp_path / "mine" / name).write_bytes(theirs)
        assert f"{name} exists" in refusal(*WRITERS[name].split())
        assert list(contents("mine").values()) == [theirs]


def test_neither_another_kind_of_output_nor_another_tools_file_is_replaced(tmp_path):
    invoke("dataset_tool", "--source=photos", "--dest=set.zip")
    with zipfile.ZipFile("nvidias.zip", "w") as archive:
        archive.write("photos/0000.png", "00000/img00000000.png")
    invoke("train", *BRIEF, "--run-dir=run")
    Path("page.html").write_text("<p>Mine</p>")
    shutil.copy("classes.safetensors", "other.bin")
    before = contents(tmp_path)
    for out in ("set.zip", "other.bin", "run/log.txt"):
        assert "not replaced" in refusal("export", MODEL, f"--out={out}", "--format=pkl")
    assert "not replaced" in refusal("dataset_tool", "--source=photos", "--dest=nvidias.zip")
    assert "not replaced" in refusal("report", "run", "--out=page.html")
    assert contents(tmp_path) == before
    for out in ("new.html", "new.html", "run/report.html"):
        invoke("report", "run", f"--out={out}")


def test_marked_videos_still_play_to_their_end():
    for name in ("video.mp4", "video.gif"):
        invoke(*GENERATE.split(), f"--video={name}", "--frames=2")
        decode = [
            imageio_ffmpeg.get_ffmpeg_exe(),
            "-v",
            "warning",
            "-i",
            f"mine/{name}",
            "-f",
            "rawvideo",
            "-pix_fmt",
            "gray",
            "-",
        ]
        result = subprocess.run(decode, capture_output=True, check=True)
        assert (len(result.stdout), result.stderr) == (4 * 16 * 16, b"")


@pytest.mark.parametrize("name", ["log.txt", "report.html", "reals.png", "metric-fid50k_full.jsonl"])
def test_a_new_run_keeps_out_of_a_folder_with_such_a_file(name):
    Path("photos", name).write_text("mine")
    before = contents("photos")
    assert name in refusal("train", *BRIEF, "--run-dir=photos")
    assert contents("photos") == before


def test_a_run_leaves_the_users_other_files_in_its_folder_alone():
    invoke("train", *BRIEF, "--run-dir=run")
    names = [
        "network-snapshot-000000 copy.safetensors",
        "training-state-0-saved.safetensors",
        ".notes.partial",
    ]
    for name in names:
        Path("run", name).write_text("mine")
    invoke("train", "--resume=run", "--kimg=0.02", "--tick=0.004", "--snap=1", "--keep=1")
    assert [Path("run", name).read_text() for name in names] == ["mine"] * 3


@pytest.mark.parametrize(
    "script", ["generate --seeds=0-1 --grid --video=gif --frames=2", "style_mixing --rows=0 --cols=1"]
)
def test_two_classes_in_one_folder_are_both_kept(script):
    def draw(label, folder):
        invoke(*script.split(), "--network=classes.safetensors", f"--class={label}", f"--outdir={folder}")
        return {path.name: data for path, data in contents(folder).items()}

    cats, dogs = draw("cat", "cats"), draw("big dog", "dogs")
    draw("cat", "both")
    assert draw("big dog", "both") == dogs | {name.replace(".", "-cat."): data for name, data in cats.items()}
    again = draw("cat", "both")
    assert again.items() >= cats.items() and sorted(again.values()) == sorted(
        [*cats.values(), *dogs.values()]
    )


def test_output_among_the_photos_never_becomes_training_data(monkeypatch):
    monkeypatch.chdir("photos")
    for _ in range(2):
        assert "Using 6 of them" in invoke("train", *BRIEF, "--data=.").stdout
    run = next(Path("training-runs").iterdir())
    invoke(
        "generate", f"--network={run}", "--seeds=0-2", "--grid", "--video=gif", "--frames=2", "--outdir=out"
    )
    invoke("generate", f"--network={run}", "--seeds=3", "--outdir=.")
    invoke("calc_metrics", f"--network={run}", "--metrics=memorization", "--num-gen=4", "--outdir=.")
    output = invoke("train", f"--resume={run}", "--kimg=0.012").stdout
    assert "Using 6 of them" in output and "Left out, as Frugan's own output" in output
    assert len(ImageFolderDataset(shutil.make_archive("../all", "zip"))) == 6
    assert "Wrote 6 images" in invoke("dataset_tool", "--source=.", "--dest=../set.zip").stdout
    assert len(ImageFolderDataset("out")) == 3  # Asked for by name.
    assert "no images but Frugan's own" in refusal("train", *BRIEF, f"--data={run}")


def test_a_converted_folder_is_left_out_only_beside_its_originals(tmp_path):
    write_images(tmp_path / "set/raw", random_images(4, 16, seed=1), "jpg")
    invoke("dataset_tool", "--source=set/raw", "--dest=set/small")
    invoke("dataset_tool", "--source=photos", "--dest=set/others")
    assert ImageFolderDataset("set", use_labels=True).class_names == ["others", "raw"]
    assert len(ImageFolderDataset("set/small")) == 4


def test_only_the_samples_of_a_folder_are_scored():
    invoke(*GENERATE.split(), "--seeds=0-4", "--video=gif")
    assert json.loads(invoke("calc_metrics", "--generated=mine", "--data=photos").stdout)["num_gen"] == 5


def test_a_changed_set_is_refused_with_the_files_named():
    invoke("train", *BRIEF, "--data=photos", "--subset=3", "--run-dir=run")
    score = ["calc_metrics", "--network=run", "--num-gen=4"]
    Path("photos/0000.png").rename("photos/0.png")  # The same images in the same order.
    invoke(*score)
    write_images(Path("new"), random_images(2, 16, seed=1))
    Path("new/0000.png").rename("photos/stranger.png")
    Path("new/0001.png").rename("photos/0001.png")
    Path("photos/0002.png").unlink()
    for message in (refusal(*score), refusal("train", "--resume=run", "--kimg=1")):
        assert "added: stranger.png; missing: 0002.png; changed: 0001.png" in message
    assert json.loads(invoke(*score, "--data=photos").stdout)["num_real"] == 6


def test_a_snapshot_alone_knows_its_training_set_only_by_content():
    invoke("train", *BRIEF, "--data=photos", "--subset=3", "--run-dir=run")
    score = ["calc_metrics", "--num-gen=4", "--metrics=memorization"]
    expected = json.loads(invoke(*score, "--network=run").stdout)
    alone = f"--network={shutil.copy(max(Path('run').glob('network-*')), 'alone.safetensors')}"
    assert "name a set with --data" in refusal(*score, alone)
    found = json.loads(invoke(*score, alone, f"--data={Path('photos').rename('moved')}").stdout)
    assert (found["results"], found["num_real"]) == (expected["results"], 6)


def test_shared_files_hold_nothing_private(tmp_path):
    data = write_images(tmp_path / "private-place" / "photos", random_images(6, 16))
    for path in data.iterdir():
        path.rename(path.with_stem(f"patient-{path.stem}"))
    run = tmp_path / "private-place" / "run"
    with serving(Path("model.safetensors").read_bytes()) as (url, requests):
        secret = url.replace("//", "//user-name:pass-word@") + "?token=hush"
        flags = ["--device=cpu", "--batch=4", f"--data={data}", f"--metrics-data={data}", f"--run-dir={run}"]
        flags += ["--metrics=fd_dinov2,memorization", "--num-gen=4"]
        output = invoke("train", *flags, f"--resume={secret}", "--kimg=0.008").output
        output += invoke("train", *flags, f"--resume={secret}er", "--kimg=0.012").output  # A new token.
    output += refusal("train", *flags, f"--resume={secret.replace('model', 'other')}")
    output += refusal("generate", f"--network={secret}-new", "--seeds=0", "--outdir=out")
    assert requests == ["/model.pkl?token=hush"]
    for text in (output.encode(), *contents(run).values()):
        assert not re.search(b"user-name|pass-word|hush", text)

    invoke("export", f"--network={run}", "--out=model.pkl")
    invoke(
        "report", run, shutil.copytree(run, tmp_path / "elsewhere" / "copy"), f"--out={data / 'both.html'}"
    )
    shared = [*run.glob("network-*"), Path("model.pkl"), run / "report.html", data / "both.html"]
    for path in shared:
        assert not re.search(f"private-place|patient-|{tmp_path.name}".encode(), path.read_bytes()), path

    embedded = re.findall(r'base64,([^"]+)"', (run / "report.html").read_text())
    tiles = np.stack([np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in embedded])
    reals = random_images(6, 16).transpose(0, 2, 3, 1)
    likeness = np.corrcoef(tiles.reshape(len(tiles), -1), reals.reshape(6, -1))[: len(tiles), len(tiles) :]
    assert len(tiles) > 12 and np.nanmax(likeness) < 0.5


@pytest.mark.parametrize(
    ("address", "clean"),
    [
        ("https://host:8080/a/m.pkl?sig=1#x", "https://host:8080/a/m.pkl"),
        ("http://token@host/m.pkl?mail=a@b", "http://host/m.pkl"),
        ("http://me:p@ss@host/m.pkl", "http://host/m.pkl"),
        ("http://me:pa/s#s@host/m.pkl", "http://host/m.pkl"),
        ("http://[::1]:80/m@2.pkl", "http://[::1]:80/m@2.pkl"),
        ("runs/a:b@c?d", "runs/a:b@c?d"),
    ],
)
def test_what_an_address_loses(address, clean):
    assert without_secrets(address) == clean


def test_a_tilde_is_the_home_folder_in_every_flag(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(write_images(tmp_path / "cwd", []))
    model = "--network=~/model.safetensors"
    for line in (
        f"generate {model} --seeds=0-1 --outdir=~/out --video=~/walk.gif --frames=2",
        f"style_mixing {model} --rows=0 --cols=1 --outdir=~/mixed",
        f"projector {model} --target=~/photos/0000.png --outdir=~/found --num-steps=2 --save-video=0",
        f"generate {model} --projected-w=~/found/projected_w.npz --outdir=~/found",
        f"export {model} --out=~/model.pkl",
        f"calc_metrics {model} --data=~/photos --num-gen=4 --outdir=~/scores",
        "dataset_tool --source=~/photos --dest=~/set.zip",
        f"train {' '.join(BRIEF)} --data=~/set.zip --run-dir=~/run",
        "report ~/run --out=~/page.html",
    ):
        invoke(*line.split())
    assert not list(Path().iterdir())
    assert "does not exist" in refusal("train", "--data=~no-such-user/photos")


@pytest.mark.parametrize("refused", [stat.S_ISDIR, lambda mode: True])
def test_a_file_system_that_refuses_fsync_works(monkeypatch, refused):
    def fsync(descriptor):
        if refused(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert "Finished" in invoke("train", *BRIEF, "--run-dir=run").stdout
