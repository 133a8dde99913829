"""train.py through its command line."""

import json
import math
import os
import pty
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from frugan.inference.drs import RejectionSampler
from frugan_core.diffusion import ForwardDiffusion
from tests.dataset_samples import numbered, write
from tests.helpers import ROOT, command, invoke, reference_file, refusal, relative_error
from tests.metrics_helpers import use_small_detectors
from tests.model_helpers import grey_error, seed_z
from tests.train_helpers import TINY, assert_same_state, backbone_flags, ticks
from training.data import demo
from training.models.opening import load_networks
from training.step import trainer


@pytest.fixture
def photos(tmp_path):
    for index in range(6):
        folder = tmp_path / "photos" / ("cats", "dogs")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return tmp_path / "photos"


def options(*flags):
    output = invoke("train", "--dry-run", *flags).stdout
    return json.JSONDecoder().raw_decode(output, output.index("{"))[0]


def pipes(resolved):
    return [kwargs["class_name"].rsplit(".", 1)[1] for kwargs in resolved["augment_kwargs"]]


def test_the_demo_writes_nvidias_run_folder(tmp_path):
    (tmp_path / "00041-older").mkdir()
    output = invoke(
        "train", *TINY, "--cfg=auto", "--kimg=0.08", "--tick=0.02", "--snap=2", f"--outdir={tmp_path}"
    ).stdout
    (run_dir,) = tmp_path.glob("00042-faces-auto1-*-dani-*")
    assert "built-in demo" in output.splitlines()[0]
    assert str(run_dir / "fakes000000_080.png") in output.splitlines()[-4]
    assert str(run_dir / "report.html") in output.splitlines()[-3]
    assert "The samples cover" in output.splitlines()[-2]
    assert "--data=" in output.splitlines()[-1]
    assert (run_dir / "log.txt").read_text() == output
    for name in ("training_options.json", "reals.png", "fakes_init.png", "events.out.tfevents.*"):
        assert list(run_dir.glob(name)), name
    stamps = [
        path.stem.removeprefix("network-snapshot-") for path in sorted(run_dir.glob("network-snapshot-*"))
    ]
    assert stamps == ["000000_004", "000000_044", "000000_080"]

    first, *_, last = ticks(run_dir)
    losses = ["scores/fake", "scores/real", "signs/fake", "signs/real", "G/loss", "G/reg", "D/loss", "D/reg"]
    timings = [
        "total_sec",
        "sec_per_tick",
        "sec_per_kimg",
        "maintenance_sec",
        "total_hours",
        "total_days",
        "Gmain",
        "Dreg",
    ]
    keys = [f"Loss/{name}" for name in (*losses, "pl_penalty", "r1_penalty")] + [
        f"Timing/{name}" for name in timings
    ]
    keys += ["Resources/cpu_mem_gb", "Resources/peak_gpu_mem_gb"]
    keys += [f"Progress/{name}" for name in ("tick", "kimg", "augment", "dani_T", "reject_N")]
    assert all(first[key].keys() == {"num", "mean", "std"} for key in keys)
    assert isinstance(first["timestamp"], float)
    assert first["Loss/scores/fake"]["num"] == 8
    assert last["Progress/dani_T"]["mean"] == 5 + round(995 * last["Progress/augment"]["mean"])


@pytest.mark.parametrize(
    ("backbone", "flags"),
    [
        ("stylegan2", ["--cfg=low_shot", "--aug=diffusion", "--cond=1", "--batch-gpu=2"]),
        ("stylegan2", ["--cfg=cifar", "--aug=diffaug,ada", "--precision=bf16", "--mirror=1", "--subset=3"]),
        ("insgen", ["--aug=diffusion"]),
        ("insgen", ["--aug=linear,dani", "--cond=1", "--reject-order=arbitrary"]),
        ("fastgan", ["--cond=1", "--d-pos=last", "--dani-t=50"]),
        ("fastgan", ["--cfg=fastgan_lite", "--aug=diffusion", "--reject-fixed=1"]),
    ],
)
def test_each_backbone_trains_saves_and_generates(backbone, flags, photos, tmp_path):
    run_dir = tmp_path / "run"
    data = [f"--data={photos}", "--metrics=none", "--kimg=0.02", f"--run-dir={run_dir}"]
    invoke("train", *backbone_flags(backbone, tmp_path), *flags, *data)
    assert all(math.isfinite(value["mean"]) for name, value in ticks(run_dir)[-1].items() if "/" in name)
    assert ticks(run_dir)[-1]["Progress/nonfinite_steps"]["mean"] == 0
    early, late = (load_networks(path) for path in sorted(run_dir.glob("network-snapshot-*")))
    for name in ("G", "D"):
        assert not any(map(torch.equal, early[name].parameters(), late[name].parameters()))
    label = ["--class=dogs"] * ("--cond=1" in flags)
    invoke("generate", f"--network={run_dir}", "--seeds=1", f"--outdir={tmp_path / 'out'}", *label)
    assert np.asarray(Image.open(tmp_path / "out" / "seed0001.png")).std() > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--data=no/such/folder"], "no/such/folder"),
        (["--data="], "--data is empty"),
        (["--data={empty}"], "no image"),
        (["--aug=fixed"], "needs --p"),
        (["--aug=ada", "--p=0.5"], "needs --aug=fixed"),
        (["--aug=noaug", "--augpipe=bg"], "--augpipe would have no effect"),
        (["--aug=noaug", "--target=0.5"], "--target would have no effect"),
        (["--aug=noaug,ada"], "conflicts"),
        (["--aug=ada,fixed", "--p=0.5"], "twice"),
        (["--aug=dany"], "has no 'dany'"),
        (["--reject-lambda=0.5"], "needs --reject=qaddrs"),
        (["--reject=qaddrs", "--batch=3"], "less than one sample"),
        (["--batch=6", "--gpus=4"], "cannot be split"),
        (["--batch=6", "--batch-gpu=4"], "does not divide"),
        (["--fp32=1", "--precision=bf16"], "conflicts"),
        (["--kimg=nan"], "not a finite number"),
        (["--kimg=0"], "--kimg"),
        (["--resolution=40"], "--resolution=40"),
        (["--cbase=16"], "leaves no channel"),
        (["--cond=1"], "label"),
        (["--freezed=99"], "has 10 layers"),
        (["--metrics=fid5k_ful"], "fid5k_full"),
        (["--cfg=fastgan", "--gamma=1"], "no R1 penalty"),
        (["--cfg=fastgan", "--resolution=16"], "32 to 1024"),
        (["--cfg=fastgan", "--aug=dani,diffaug"], "must come last"),
        (["--cfg=fastgan", "--cbase=512", "--features=resnet81"], "resnet81"),
        (["--aug=dani", "--d-pos=last"], "--d-pos would have no effect"),
        (["--features=resnet18"], "needs --cfg=fastgan"),
        (["--resume=missing.pkl"], "missing.pkl"),
        (["--run-dir=elsewhere"], "conflicts"),
        pytest.param(
            ["--device=cuda"],
            "no GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_bad_input_gets_one_line_and_no_run_folder(flags, cause, tmp_path):
    assert cause in refusal(
        "train", *(flag.format(empty=tmp_path) for flag in flags), f"--outdir={tmp_path / 'runs'}"
    )
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("cfg", "gpus", "expected"),
    [
        # batch, per pass, deviation group, cbase, lr, gamma, EMA, ramp, mapping layers, kimg
        ("auto", 1, (16, 16, 4, 16384, 0.0025, 0.8192, 5, 0.05, 2, 25000)),
        ("auto", 8, (64, 8, 4, 16384, 0.0025, 0.2048, 20, 0.05, 2, 25000)),
        ("auto", 5, (60, 12, 4, 16384, 0.0025, 13.1072 / 60, 18.75, 0.05, 2, 25000)),
        ("stylegan2", 1, (32, 4, 4, 32768, 0.002, 10, 10, 0.05, 8, 25000)),
        ("paper256", 8, (64, 8, 8, 16384, 0.0025, 1, 20, 0.05, 8, 25000)),
        ("paper256", 16, (64, 4, 4, 16384, 0.0025, 1, 20, 0.05, 8, 25000)),
        ("paper512", 1, (64, 8, 8, 32768, 0.0025, 0.5, 20, 0.05, 8, 25000)),
        ("paper1024", 2, (32, 4, 4, 32768, 0.002, 2, 10, 0.05, 8, 25000)),
        ("cifar", 2, (64, 32, 32, 32768, 0.0025, 0.01, 500, 0.05, 2, 100000)),
        ("low_shot", 1, (8, 8, 4, 32768, 0.002, 10, 10, 0.05, 2, 300)),
        ("insgen", 8, (64, 8, 8, 16384, 0.0025, 1, 20, 0.05, 8, 25000)),
    ],
)
def test_presets_have_their_published_values(cfg, gpus, expected):
    o = options(f"--cfg={cfg}", f"--gpus={gpus}", "--resolution=256")
    D = o["D_kwargs"]
    actual = (
        o["batch_size"],
        o["batch_gpu"],
        D["epilogue_kwargs"]["mbstd_group_size"],
        D["channel_base"],
        o["G_lr"],
    )
    actual += (
        o["loss_kwargs"]["r1_gamma"],
        o["ema_kimg"],
        o["ema_rampup"],
        o["G_kwargs"]["mapping_kwargs"]["num_layers"],
    )
    assert (*actual, o["total_kimg"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("flags", "names", "target", "ada_kimg"),
    [
        (["--cfg=auto", "--aug=dani"], ["AugmentPipe", "DANIPipe"], 0.6, 500),
        (["--cfg=auto", "--aug=dani", "--kimg=1"], ["AugmentPipe", "DANIPipe"], 0.6, 500),
        (["--cfg=auto", "--aug=noaug,dani"], ["DANIPipe"], 0.6, 500),
        (["--cfg=low_shot", "--aug=diffusion"], ["DiffAugment", "DiffusionPipe"], 0.6, 100),
        (["--cfg=low_shot", "--aug=diffaug,ada"], ["DiffAugment", "AugmentPipe"], 0.6, 500),
        (["--cfg=fastgan", "--aug=dani"], ["DiffAugment", "DANIPipe"], 0.45, 100),
    ],
)
def test_what_aug_means(flags, names, target, ada_kimg):
    resolved = options(*flags)
    assert (pipes(resolved), resolved["ada_target"], resolved["ada_kimg"]) == (names, target, ada_kimg)


def test_a_half_life_that_the_user_gives_is_ramped_only_where_the_preset_says():
    assert [options(f"--cfg={cfg}", "--ema-kimg=1")["ema_rampup"] for cfg in ("paper256", "auto")] == [
        None,
        0.05,
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch-gpu=1"], "ranks 1 of the 4 samples at a time"),
        (["--batch-gpu=2", "--reject-lambda=0.75"], "ranks 2 of the 4"),
        (["--reject-group=1"], "--reject-group=1, QADDRS ranks 1"),
        (["--reject-group=3"], "does not divide"),
        (["--reject-group=2", "--reject=none"], "no effect"),
    ],
)
def test_qaddrs_refuses_passes_in_which_it_cannot_rank(flags, cause):
    assert cause in refusal("train", *TINY, *flags, "--dry-run")


def test_neither_a_continued_run_nor_the_memory_hint_leads_there(tmp_path, monkeypatch):
    invoke("train", *TINY, "--batch-gpu=1", "--gpus=4", "--dry-run")
    invoke("train", *TINY, "--batch-gpu=2", "--kimg=0.004", f"--run-dir={tmp_path}")
    assert "QADDRS ranks 1" in refusal("train", f"--resume={tmp_path}", "--batch-gpu=1")
    monkeypatch.setattr(trainer.Trainer, "step", lambda *_: torch.empty(2**50))
    assert "use a lower --resolution" in refusal("train", f"--resume={tmp_path}", "--kimg=1")


def train_on_labels(folder, labels, *flags):
    data = write(
        folder / "set",
        numbered(4) | {"dataset.json": {"labels": list(zip(numbered(4), labels, strict=True))}},
    )
    invoke(
        "train",
        *TINY,
        f"--data={data}",
        "--cond=1",
        "--metrics=none",
        "--kimg=0.004",
        *flags,
        f"--run-dir={folder / 'run'}",
    )
    return ["generate", f"--network={folder / 'run'}", "--seeds=0", f"--outdir={folder}"]


@pytest.mark.parametrize("labels", [[1, 2, 1, 2], [[0, 1, 0], [0, 0, 1]] * 2])
def test_a_class_that_never_trained_is_refused(tmp_path, labels):
    generate = train_on_labels(tmp_path, labels)
    invoke("export", generate[1], f"--out={tmp_path / 'model.pkl'}")
    for network in (generate[1], f"--network={tmp_path / 'model.pkl'}"):
        assert "no training image had class 0: give --class one of 1, 2" in refusal(
            *generate, network, "--class=0"
        )
    assert "no class" in refusal(*generate, "--class=1,0,0")
    invoke(*generate, "--class=2")


def test_so_is_one_that_the_subset_left_out(tmp_path):
    generate = train_on_labels(tmp_path, ["a", "b", "c", "d"], "--subset=2")
    kept = sorted("abcd"[index] for index in np.random.RandomState(0).permutation(4)[:2])
    assert refusal(*generate, f"--class={min(set('abcd') - set(kept))}").endswith(f"one of {', '.join(kept)}")


def test_a_model_of_measurements_takes_a_vector(tmp_path):
    generate = train_on_labels(tmp_path, [[0.5, -1], [1, 0], [2, 3], [0, 0]])
    for flags in ([], ["--class=1"], ["--class=1,2,3"], ["--class=1,nan"]):
        assert "vectors of 2" in refusal(*generate, *flags)
    invoke(*generate, "--class=-0.5,2")
    G = load_networks(tmp_path / "run").G_ema
    expected = G(seed_z([0], G.z_dim), torch.tensor([[-0.5, 2]]), noise_mode="const")[0]
    assert grey_error(tmp_path / "seed0000.png", expected) <= 1


@pytest.mark.parametrize("backbone", ["stylegan2", "fastgan"])
def test_drs_shows_d_what_dani_showed_it_at_t_0(backbone, tmp_path, monkeypatch):
    losses, step = [], trainer.Trainer.step
    monkeypatch.setattr("frugan_core.overfitting.signs", torch.sigmoid)  # So that p rises.
    monkeypatch.setattr(
        trainer.Trainer, "step", lambda self, *batch: (step(self, *batch), losses.append(self.loss))
    )
    flags = [*backbone_flags(backbone, tmp_path), "--aug=noaug,dani", "--precision=fp32", "--kimg=0.016"]
    invoke("train", *flags, f"--run-dir={tmp_path / 'run'}")
    assert losses[-1].controller.p > 0.5
    monkeypatch.setattr(
        ForwardDiffusion, "draw_t", lambda _, x, *__: torch.zeros(len(x), 1, dtype=torch.long)
    )
    calls, score = [], RejectionSampler.score
    monkeypatch.setattr(
        RejectionSampler,
        "score",
        lambda self, *args: calls.append((args, score(self, *args))) or calls[-1][1],
    )
    use_small_detectors(monkeypatch)
    drs = [
        f"--network={tmp_path / 'run'}",
        "--drs",
        "--drs-burn-in=4",
        "--drs-percentile=0",
        f"--outdir={tmp_path}",
    ]
    for script, flag in (("generate", "--seeds=0"), ("calc_metrics", "--num-gen=2")):
        invoke(script, *drs, flag)
        inputs, logits = calls[-1]
        assert relative_error(logits, losses[-1].eval().discriminate(*inputs).mean(1)) < 1e-4


def test_help_and_a_dry_run_do_not_import_torch():
    calls = [f"train.main([{flag!r}], standalone_mode=False)" for flag in ("--help", "--dry-run")]
    script = "; ".join(["import sys, train", *calls, "sys.exit('torch' in sys.modules)"])
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True).returncode == 0


def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path):
    reader, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "24"], stdin=terminal, check=True)
    flags = [*TINY, "--kimg=0.2", f"--run-dir={tmp_path}"]
    process, shown = subprocess.Popen(command("train", *flags), stdout=terminal, stderr=terminal), b""
    os.close(terminal)
    with pytest.raises(OSError):  # A terminal's end of file.
        while True:
            shown += os.read(reader, 4096)
    assert process.wait() == 0
    assert b"/200 [00:0" in shown and b"<00:" in shown
    assert "Training" not in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("name", ["ada-rgb32", "ada-cond-gray16", "stylegan3-repo-rgb32"])
def test_fine_tuning_takes_the_architecture_and_weights_of_a_pickle(name, photos, tmp_path):
    source = reference_file(f"{name}.pkl")
    flags = [
        f"--data={photos}",
        f"--resume={source}",
        "--batch=4",
        "--kimg=0.004",
        "--metrics=none",
        "--freezed=2",
    ]
    flags += [
        "--aug=dani",
        "--reject=qaddrs",
        "--glr=1e-9",
        "--ema-kimg=1e9",
        "--device=cpu",
        "--precision=fp32",
        "--cond=1",
    ]
    output = invoke("train", *flags, f"--run-dir={tmp_path / 'run'}").stdout
    before, after = load_networks(source), load_networks(tmp_path / "run")
    assert "Fine-tuning from" in output
    fresh = output.split("G starts afresh in: ")[1].splitlines()[0].split(", ")
    assert all(key.startswith(("mapping.embed", "mapping.fc0.weight")) for key in fresh)
    assert after.G.mapping.num_layers == before.G.mapping.num_layers
    ws = torch.randn(2, before.G.num_ws, before.G.w_dim)
    assert relative_error(*(n.G_ema.synthesis(ws, noise_mode="const") for n in (after, before))) < 1e-5
    top = f"b{before.D.img_resolution}"
    old, new = before.D.state_dict(), after.D.state_dict()
    assert [torch.equal(old[k], new[k]) for k in (f"{top}.conv0.weight", f"{top}.conv1.weight")] == [
        True,
        False,
    ]
    resolved = json.loads((tmp_path / "run" / "training_options.json").read_text())
    assert (resolved["ada_kimg"], resolved["ema_rampup"]) == (100, None)
    assert "conflicts" in refusal("train", *flags, "--cmax=7", "--dry-run")


def test_metrics_mark_the_best_and_leave_training_as_it_was(tmp_path, monkeypatch):
    use_small_detectors(monkeypatch)
    flags = [*TINY, "--kimg=0.1", "--tick=0.02", "--snap=1"]
    invoke("train", *flags, f"--run-dir={tmp_path / 'plain'}")
    run_dir = tmp_path / "scored"
    invoke(
        "train",
        *flags,
        "--metrics=fid5k_full,kid50k_full",
        "--num-gen=16",
        "--keep=2",
        f"--run-dir={run_dir}",
    )
    assert_same_state(tmp_path / "plain", run_dir)
    lines = [json.loads(line) for line in (run_dir / "metric-fid5k_full.jsonl").read_text().splitlines()]
    best = min(lines, key=lambda line: line["results"]["fid5k_full"])["snapshot_pkl"]
    kept = [path.name for path in sorted(run_dir.glob("network-snapshot-*"))]
    assert (len(lines), len(kept)) == (6, 2)
    assert {best, lines[-1]["snapshot_pkl"]} <= set(kept)
    assert json.loads((run_dir / "best.json").read_text())["snapshot"] == best


def test_a_failing_metric_does_not_end_training(tmp_path, monkeypatch):
    use_small_detectors(monkeypatch)
    monkeypatch.setattr("metrics.evaluator.Evaluator.evaluate", lambda *_, **__: 1 / 0)
    output = invoke("train", *TINY, "--kimg=0.02", "--metrics=fid5k_full", f"--run-dir={tmp_path}").stdout
    assert output.count("training goes on: ZeroDivisionError") == 2
    assert "Finished at 0.02 kimg" in output


def test_a_reference_of_another_size_is_refused_before_training(tmp_path, photos, monkeypatch):
    use_small_detectors(monkeypatch)
    for path in photos.rglob("*.png"):
        Image.open(path).resize((16, 16)).save(path)
    flags = [f"--data={demo.pictures()}", "--metrics=fid5k_full", f"--metrics-data={photos}"]
    assert "16 px, and this run makes 8 px" in refusal(
        "train", *TINY, *flags, f"--outdir={tmp_path / 'runs'}"
    )
    assert not (tmp_path / "runs").exists()


def test_running_out_of_memory_names_a_batch_to_try(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    hint = refusal("train", *TINY, "--batch=12", "--kimg=0.012", f"--run-dir={tmp_path}").partition(
        "train.py"
    )[2]
    monkeypatch.undo()
    assert "as 6 per pass" in invoke("train", *shlex.split(hint)).stdout


def test_pinned_p_and_collapse_get_advice(tmp_path, monkeypatch):
    monkeypatch.setattr("frugan_core.overfitting.signs", torch.ones_like)
    monkeypatch.setattr(
        "training.run.sample_grid.quantise", lambda images: torch.zeros_like(images, dtype=torch.uint8)
    )
    output = invoke("train", *TINY, "--kimg=0.08", "--tick=0.016", f"--run-dir={tmp_path}").stdout
    assert output.count("p is pinned at 1") == 1
    assert "samples have collapsed" in output
    assert max(tick["Progress/augment"]["mean"] for tick in ticks(tmp_path)) == 1
