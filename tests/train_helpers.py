"""Tiny runs of train.py, and ways to read what they leave."""

import json
import subprocess
import time

import safetensors.torch
import torch

from tests.helpers import command
from training.step import trainer

COMMON = ["--device=cpu", "--batch=4", "--aug=dani", "--reject=qaddrs", "--ada-kimg=0.03", "--target=0"]
STYLEGAN2 = ["--cfg=demo", "--resolution=8", "--cbase=64", "--cmax=8"]
BACKBONES = {
    "stylegan2": ["--cfg=auto", "--resolution=8", "--cbase=64", "--cmax=8"],
    "insgen": ["--cfg=insgen", "--resolution=8", "--cbase=64", "--cmax=8"],
    "fastgan": ["--cfg=fastgan", "--cbase=512", "--features=test_efficientnet", "--features-res=64"],
}
TINY = [*COMMON, *STYLEGAN2]


def backbone_flags(name, folder):
    if name != "fastgan":
        return [*COMMON, *BACKBONES[name]]
    import timm

    weights = folder / "features.safetensors"
    safetensors.torch.save_file(timm.create_model("test_efficientnet").state_dict(), weights)
    return [*COMMON, *BACKBONES[name], f"--features-weights={weights}"]


def quick_flags(folder):
    """With random features, which need no download."""
    import timm

    weights = folder / "lite0.safetensors"
    safetensors.torch.save_file(timm.create_model("efficientnet_lite0").state_dict(), weights)
    return [*COMMON, "--cfg=quick", "--cmax=16", f"--features-weights={weights}"]


def states(run_dir):
    return sorted(run_dir.glob("training-state-*.safetensors"))


def assert_same_state(first, second):
    first, second = states(first)[-1], states(second)[-1]
    assert first.name == second.name
    first, second = map(safetensors.torch.load_file, (first, second))
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def ticks(run_dir):
    return [json.loads(line) for line in (run_dir / "stats.jsonl").read_text().splitlines()]


def history(run_dir):
    """What the ticks say about training, without the clock and the machine."""
    return [
        {
            name: (value["num"], round(value["mean"], 9))
            for name, value in tick.items()
            if name.startswith(("Loss", "Prog"))
        }
        for tick in ticks(run_dir)
    ]


def start(*args, **kwargs):
    return subprocess.Popen(
        command("train", *args), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **kwargs
    )


def second_rank(process):
    return next(child for child in process.children() if "spawn_main" in " ".join(child.cmdline()))


def wait_until(condition, process, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def tick_count(run_dir):
    path = run_dir / "stats.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def logged_ticks(run_dir):
    return [
        line.split()[1] for line in (run_dir / "log.txt").read_text().splitlines() if line.startswith("tick ")
    ]


def assert_same_run(first, second):
    assert_same_state(first, second)
    assert history(first) == history(second)
    assert logged_ticks(first) == logged_ticks(second)
    assert {p.name for p in first.glob("[!.et]*")} == {p.name for p in second.glob("[!.et]*")}


def at_iteration(monkeypatch, iteration, action):
    """Do `action(trainer)` once, just after that iteration."""
    step, pending = trainer.Trainer.step, [action]

    def stepping(self, *batch):
        step(self, *batch)
        if self.iteration == iteration and pending:
            pending.pop()(self)

    monkeypatch.setattr(trainer.Trainer, "step", stepping)
