"""reproduce.py through its command line."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict

import pytest

import train
from benchmarks.synthetic import config_for
from dnnlib.paths import try_lock
from frugan.reproduction import machine
from frugan.reproduction.cells import Selection
from frugan.reproduction.tables import built_in_tables, find_table, spell_flags
from tests.helpers import command, invoke, refusal, run
from tests.metrics_helpers import LASTING_CACHE, random_images, use_small_detectors, write_images
from tests.train_helpers import assert_same_state, wait_until
from training.run import history
from training.step.trainer import Trainer

NAME = "=SUM(A1) | 50% <b>_x_ \\input{y}"
RECIPES = f"""
flags = "--cfg=demo --resolution=8 --cbase=64 --cmax=8 --batch=4 --kimg=0.016 --tick=0.008 --metrics=none"
[recipes]
plain = {{ name = '{NAME}', flags = "" }}
rejecting = {{ extends = "plain", flags = "--reject=qaddrs --reject-fixed=1" }}
[tables.mine]
datasets = ["my $(photos)"]
runs = 2
score = "--metrics=fd_dinov2 --num-gen=4"
quantities = {{ Distance = "fd_dinov2", N = "mean_N" }}
rows = [{{ recipe = "plain", published.Distance = [1.5] }}, {{ recipe = "rejecting" }}]
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A user's recipe file and data, in the working directory."""
    monkeypatch.chdir(tmp_path)
    use_small_detectors(monkeypatch)
    write_images(tmp_path / "datasets" / "my $(photos)", random_images(6, 8))
    (tmp_path / "mine.toml").write_text(RECIPES)
    return tmp_path / "mine.toml"


def records(*arguments):
    return list(csv.DictReader(io.StringIO(invoke("reproduce", "report", *arguments, "--format=csv").stdout)))


def cells_of(table, outdir):
    return Selection.of(find_table(str(table)), "full", outdir).cells()


def test_a_table_stops_continues_skips_and_equals_its_printed_commands(own, tmp_path, monkeypatch):
    script = invoke("reproduce", "run", own, "--dry-run", "--outdir=typed").stdout.splitlines()
    assert script[-1] == "# 4 of 4 cells to do: 4 runs, 0.064 kimg in total"

    step, steps = Trainer.step, []

    def step_and_signal(trainer, *batch):
        steps.append(step(trainer, *batch))
        if len(steps) in (6, 12):  # In the middle of the second run, and at the very end of the third.
            os.kill(os.getpid(), signal.SIGUSR1)

    monkeypatch.setattr(Trainer, "step", step_and_signal)
    assert invoke("reproduce", "run", own, ok=False).exit_code == 75
    assert [(each["runs"], each["mean"] != "") for each in records(own)[::2]] == [("1", True), ("0", False)]
    assert "(1 of 2 runs)" in invoke("reproduce", "report", own).stdout
    assert invoke("reproduce", "run", own, ok=False).exit_code == 75
    assert "4 of 4 cells are finished" in invoke("reproduce", "run", own).stdout
    assert "0 of 4 cells to do" in invoke("reproduce", "run", own).stdout
    assert len(steps) == 16

    cells, scores = cells_of(own, tmp_path / "reproduced"), []
    for line in (line for line in script if not line.startswith("#")):
        words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()
        printed = invoke(words[1].removesuffix(".py"), *words[2:]).stdout
        scores += [json.loads(printed)["results"]["fd_dinov2"]] if "calc" in words[1] else []
    assert_same_state(cells[1].run_dir, cells_of(own, tmp_path / "typed")[1].run_dir)
    plain, _, _, rejected = records(own)
    first, second = scores[0], scores[2]
    expected = [(first + second) / 2, abs(first - second) / 2**0.5, (first + second) / 2 - 1.5]
    assert [float(plain[key]) for key in ("mean", "deviation", "difference")] == pytest.approx(expected, 1e-5)
    assert (rejected["mean"], rejected["published"]) == ("1", "")

    own.write_text(RECIPES.replace("runs = 2", "runs = 1"))
    assert {each["runs"] for each in records(own)} == {"1"}
    own.write_text(RECIPES.replace("--kimg=0.016", "--kimg=0.008"))
    assert {each["mean"] for each in records(own)} == {""}
    assert not any(cell.run_dir.exists() for cell in cells_of(own, tmp_path / "reproduced"))
    own.write_text(RECIPES)
    next((tmp_path / "datasets" / "my $(photos)").iterdir()).unlink()
    assert "trained on other images" in refusal("reproduce", "run", own)


def test_the_machine_never_changes_a_recipe():
    def trainings(*arguments):
        lines = invoke("reproduce", "run", *arguments, "--dry-run").stdout.splitlines()
        return [line.split() for line in lines if "train.py" in line]

    def fitted(rows, *flags):
        found = trainings("qaddrs-1", f"--rows={rows}", "--datasets=AnimalFace-dog", *flags)
        return [
            " ".join(word for word in line if word.startswith(("--gpus", "--batch-gpu", "--reject-g")))
            for line in found
        ]

    assert fitted("diffaug,insgen,projected", "--gpus=16") == [
        "--gpus=1 --batch-gpu=4",
        "--gpus=8 --batch-gpu=8",
        "--gpus=2 --batch-gpu=32",
    ]
    assert fitted("insgen-qaddrs", "--gpus=3", "--batch-gpu=64") == [
        "--gpus=2 --batch-gpu=32 --reject-group=8"
    ]
    assert fitted("projected", "--batch-gpu=64") == ["--gpus=1 --batch-gpu=32"]
    for row, size in (("projected", 16), ("insgen", 4), ("diffaug", 2)):
        assert "would change what" in refusal(
            "reproduce", "run", "qaddrs-1", f"--rows={row}", f"--batch-gpu={size}", "-n"
        )
    compiled, eager = trainings("study-fast-path", "--seeds=0", "--compile=off")
    assert "--compile=on" in compiled and "--compile=off" in eager


@pytest.mark.parametrize("offer", [{"--gpus": "16"}, {"--gpus": "3"}, {"--gpus": "8", "--batch-gpu": "32"}])
def test_every_built_in_recipe_resolves_alike_on_any_machine(offer):
    def trained(flags):
        parsed = train.main.make_context("train", spell_flags(flags)).params
        given = {
            name: list(x) if isinstance(x, tuple) else x for name, x in parsed.items() if name != "resolution"
        }
        config = config_for(256, ranks=parsed["gpus"] or 1, **given)
        experiment, at_once = (
            asdict(config.experiment),
            config.execution.batch_gpu * config.execution.num_gpus,
        )
        if rejection := experiment["loss_kwargs"].get("rejection"):
            rejection["group"] = rejection["group"] or at_once
        return experiment | {
            "description": "projected" in experiment["D_kind"] and config.execution.batch_gpu
        }

    for row in (row for table in built_in_tables().values() for row in table.rows):
        assert trained(row.train | machine.fit(row, offer)) == trained(row.train), row.id


def test_a_table_trains_with_the_published_average():
    lines = invoke(
        "reproduce", "run", "qaddrs-1", "--rows=diffaug,insgen,projected", "--datasets=AnimalFace-dog", "-n"
    ).stdout
    assert re.findall(r"--ema-kimg=(\S+)", lines) == ["10", "20"]


def test_the_auto_preset_keeps_its_batch(own):
    own.write_text(RECIPES.replace("--cfg=demo", "").replace("--batch=4", ""))
    assert "train.py" in (lines := invoke("reproduce", "run", own, "--gpus=4", "-n").stdout)
    assert not any("--gpus" in line for line in lines.splitlines() if "train.py" in line)


def test_any_row_id_reaches_its_slurm_task(own):
    text = RECIPES.replace("rejecting", "none").replace(
        '{ recipe = "plain",', '{ id = "a, b", recipe = "plain",'
    )
    own.write_text(text)
    script = invoke("reproduce", "run", own, "--slurm", "--seeds=0", "-n").stdout
    tasks = [shlex.split(found) for found in re.findall(r"cell=\((.*)\) ;;", script)]
    for filters, recipe in zip(tasks, ("plain", "none"), strict=True):
        lines = invoke("reproduce", "run", own, *filters, "-n").stdout
        assert "1 of 1 cells" in lines and f"/{recipe}-" in lines


@pytest.mark.slow
def test_cells_on_two_processes_survive_a_failure_and_a_signal(own, tmp_path):
    text = RECIPES.replace("--batch=4 --kimg=0.016 --tick=0.008", "--batch=8 --kimg=1.6 --tick=0.08")
    own.write_text(text.replace("score = ", "# ").replace('Distance = "fd_dinov2"', 'Distance = "kimg"'))
    broken, sound, *_ = cells_of(own, tmp_path / "reproduced")
    broken.run_dir.mkdir(parents=True)
    (broken.run_dir / "stats.jsonl").touch()
    arguments = command("reproduce", "run", own, "--seeds=0", "--gpus=2", "--device=cpu")
    process = subprocess.Popen(arguments)
    wait_until(lambda: history.ticks(sound.run_dir), process)
    process.send_signal(signal.SIGUSR1)
    assert process.wait() == 75 and len(list(sound.run_dir.glob("training-state-*"))) == 2
    assert sound.result() is None
    assert "1 of 2 cells failed" in subprocess.run(arguments, capture_output=True, text=True).stderr
    assert sound.result()["kimg"] == [1.6]


def test_a_failed_or_claimed_cell_does_not_hold_up_the_rest(own, tmp_path):
    broken, claimed, *_ = cells_of(own, tmp_path / "reproduced")
    broken.run_dir.mkdir(parents=True)
    (broken.run_dir / "stats.jsonl").touch()
    with try_lock(claimed.run_dir.parent, ".seed0.lock"):
        result = invoke("reproduce", "run", own, ok=False)
    assert "left to another job" in result.stdout and "1 of 4 cells failed" in result.stderr
    assert [each["runs"] for each in records(own)] == ["1"] * 4


def test_names_stay_text_in_every_format(own):
    assert records(own, "--outdir=.")[0]["method"] == f"'{NAME}"
    markdown, latex = (
        invoke("reproduce", "report", own, "--outdir=.", f"--format={name}").stdout
        for name in ("markdown", "latex")
    )
    assert r"| =SUM(A1) \| 50% \<b\>\_x\_ \\input{y} |" in markdown
    assert r"=SUM(A1) \textbar{} 50\% \textless{}b\textgreater{}\_x\_ \textbackslash{}input\{y\} &" in latex


def test_smoke_is_labelled_and_never_compared_with_the_paper(tmp_path, monkeypatch):
    use_small_detectors(monkeypatch)
    place = ["qaddrs-11", f"--outdir={tmp_path}", "--datasets=AnimalFace-dog"]
    invoke("reproduce", "run", *place, "--scale=smoke", "--rows=diffaug,diffaug-drs")
    assert len(list(tmp_path.rglob("training_options.json"))) == 1  # DRS scores the same run.
    for style in ("markdown", "latex"):
        text = invoke("reproduce", "report", *place, f"--format={style}").stdout
        assert "NOT A REPRODUCTION" in text and "FID" not in text and "58.85" not in text
    plain, filtered, _ = records(*place)
    assert plain["scale"] == "smoke" and "" != plain["mean"] != filtered["mean"]
    full, *_ = records(*place, "--scale=full")
    assert (full["mean"], full["published"]) == ("", "58.85")


def test_all_missing_and_wrong_data_is_named_before_anything_runs(tmp_path):
    write_images(tmp_path / "100-shot-panda", random_images(3))
    places = [f"--data-root={tmp_path}", f"--outdir={tmp_path / 'out'}"]
    message = invoke("reproduce", "run", "qaddrs-1", *places, ok=False).stderr
    assert message.count("is missing") == 4 and message.count("data-efficient-gans") == 1
    assert "has 3 images, and the recipe needs 100" in message
    assert "--resize-filter=box" in invoke("reproduce", "run", "dani-2", *places, ok=False).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "qaddrs-13"], "choose from dani-1"),
        (["run", "dani-6", "--rows=dani"], "no row 'dani'"),
        (["run", "dani-6", "--datasets=ffhq-1k"], "choose from 100-shot-obama"),
        (["run", "dani-6", "--sbatch=-pgpu"], "needs --slurm"),
        (["report", "dani-6", "--outdir=nowhere"], "no folder nowhere"),
        (["list", "nothing.toml"], "cannot read"),
    ],
)
def test_bad_arguments(arguments, cause):
    assert cause in refusal("reproduce", *arguments)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("runs = 2", "run = 2", "run', there is no such key"),
        ("runs = 2", "runs 2", "line 8"),
        ('extends = "plain"', 'extends = "rejecting"', "extends itself"),
        ('recipe = "rejecting"', 'recipe = "other"', "lacks the recipe 'other'"),
        ("[1.5]", "[1.5, 2]", "one published value for each"),
        ("my $(photos)", "../photos", "cannot be a path"),
        ("--reject-fixed=1", "--reject-fix=1", "rejecting on my $(photos), seed 1: No such option"),
        ("--num-gen=4", "--num-gen=none", "--num-gen"),
        ("--num-gen=4", "--drs-percentile=50", "need --drs"),
        ("--kimg=0.016", "--kimg=2k", "--kimg of plain is not a number"),
        ("--cfg=demo", "--cfg=lowshot", "none of auto"),
        ("--reject-fixed=1", "--seed=3", "sets for each cell"),
        ('["my $(photos)"]', "[]", "at least 1 item"),
        ('recipe = "rejecting"', 'recipe = "rejecting", id = 1', "id', input should be a valid string"),
    ],
)
def test_bad_recipe_files(own, old, new, cause):
    own.write_text(RECIPES.replace(old, new))
    assert cause in refusal("reproduce", "run", own)
    assert not (own.parent / "reproduced").exists()


def test_the_job_script_runs_its_own_cell_and_requeues_only_itself(own, tmp_path, monkeypatch):
    for name, body in (("sbatch", "echo Submitted"), ("srun", "exit 75"), ("scontrol", "")):
        (tmp_path / name).write_text(f"#!/bin/bash\nprintf '%s\\n' \"$@\" > {tmp_path}/{name}.txt\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert (
        "Submitted" in invoke("reproduce", "run", own, "--slurm", "--sbatch=-p 'a b'", "--device=cpu").stdout
    )
    *options, script = (tmp_path / "sbatch.txt").read_text().splitlines()
    script = tmp_path / "reproduced" / "slurm" / script
    assert options == ["-p", "a b"] and "--array=0-3\n" in script.read_text()
    array = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
    assert subprocess.run(["bash", script], env=os.environ | array).returncode == 75
    assert (tmp_path / "scontrol.txt").read_text().split() == ["requeue", "7_3"]
    invoke("reproduce", *(tmp_path / "srun.txt").read_text().splitlines()[3:])
    assert [cell.result() is not None for cell in cells_of(own, tmp_path / "reproduced")] == [0, 0, 0, 1]


def test_listing_and_dry_runs_import_no_torch():
    code = "import reproduce, sys; reproduce.main(standalone_mode=False); print('torch' in sys.modules)"
    for arguments in (["list"], ["run", "dani-1", "--dry-run"]):
        output = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
        assert "5,250,000" in output and output.endswith("False\n")


@pytest.fixture
def real_weights(monkeypatch):
    monkeypatch.setenv("FRUGAN_CACHE_DIR", LASTING_CACHE)


@pytest.mark.slow
def test_a_whole_smoke_table_survives_a_kill(tmp_path, real_weights):
    arguments = ["run", "qaddrs-1", "--scale=smoke", f"--outdir={tmp_path}"]
    process = subprocess.Popen(command("reproduce", *arguments), stdout=subprocess.PIPE, text=True)
    wait_until(
        lambda: time.sleep(0.05) or len(list(tmp_path.glob("*/*/*/*/stats.jsonl"))) > 30, process, 1200
    )
    process.kill()
    process.wait()
    assert "30 of 60 cells to do" in run("reproduce", *arguments).stdout
    assert [float(each["mean"]) > 0 for each in records("qaddrs-1", f"--outdir={tmp_path}")] == [True] * 60


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("sbatch") and os.getenv("FRUGAN_TEST_SLURM")), reason="needs a test SLURM"
)
def test_a_real_job_array_requeues_and_finishes(tmp_path, real_weights):
    place = ["qaddrs-11", "--scale=smoke", "--datasets=100-shot-obama", f"--outdir={tmp_path}"]
    job = run("reproduce", "run", *place, "--slurm", "--device=cpu").stdout.split()[3].rstrip(".")
    log, deadline = tmp_path / "slurm" / f"{job}_0.log", time.monotonic() + 600
    while not (log.exists() and "[1/2]" in log.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    subprocess.run(["scancel", "--signal=USR1", f"{job}_0"], check=True)
    while subprocess.check_output(["squeue", "--noheader", f"--jobs={job}"]):
        assert time.monotonic() < deadline
        subprocess.run(["scontrol", "update", f"job={job}_0", "StartTime=now"], capture_output=True)
        time.sleep(1)
    assert log.read_text().count("cells to do") == 2
    assert [each["runs"] for each in records(*place)] == ["1"] * 3
