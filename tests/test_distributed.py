"""Several gloo processes on loopback."""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

from benchmarks.synthetic import random_batch
from frugan_core.ranks import rank
from tests.builders import PROJECTED, phase_named, set_p, trainer_for
from tests.helpers import ROOT, command, invoke, relative_error, run
from tests.train_helpers import (
    TINY,
    assert_same_state,
    second_rank,
    start,
    states,
    tick_count,
    ticks,
    wait_until,
)
from torch_utils import distributed
from torch_utils.launch import launch
from training.step.acceleration import compile_phase


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main_gradients(ranks, compiled=False):
    """Of the same 8 samples: of which the 2 to be rejected all lie in the first half."""
    trainer = trainer_for(cfg="demo", resolution=8, batch=8, ranks=ranks, aug=["noaug"], reject="qaddrs")
    loss = trainer.loss
    loss.G.synthesis.forward = functools.partial(loss.G.synthesis.forward, noise_mode="const")
    loss.D.b4.mbstd.group_size = 4
    loss.rejection.count.fill_(2)
    real, z = torch.randn(8, 3, 8, 8), torch.randn(8, loss.G.z_dim)
    # One rank's deviation groups are the even rows and the odd rows, which two ranks then hold.
    while True:
        real, z = real[torch.randperm(8)], z[torch.randperm(8)]
        highest = loss.D(real, None).flatten().topk(2).indices
        lowest = loss.D(loss.G(z, None), None).flatten().topk(2, largest=False).indices
        if not (torch.cat([highest, lowest]) % 2).any():
            break
    trainer.inputs.real.copy_(real[rank() :: ranks])
    if compiled:
        assert compile_phase(trainer, phase_named(trainer, "Dmain")) is None
    trainer.inputs.z.copy_(z[rank() :: ranks])
    return [phase_named(trainer, name).mean_gradient() for name in ("Gmain", "Dmain")]


def check_against_one_rank(device, expected, compiled):
    for ours, theirs in zip(main_gradients(2, compiled), expected, strict=True):
        assert relative_error(ours, theirs) < 1e-4
    for flags in () if compiled else ({}, {"cfg": "insgen"}, PROJECTED):
        trainer = trainer_for(**flags, ranks=2, batch=8, batch_gpu=2, aug=["dani"], reject="qaddrs")
        set_p(trainer, 0.6)
        for iteration in range(4):
            trainer.step(*random_batch(trainer, seed=2 * iteration + rank()))
        first, second = distributed.gather_objects(trainer.tensors())
        assert [name for name in first if not torch.equal(first[name], second[name])] == []
        assert trainer.stats.take()["Loss/G/loss"]["num"] % 32 == 0


@pytest.mark.parametrize("compiled", [False, True])
def test_two_ranks_rank_together_compute_one_ranks_gradients_and_stay_identical(compiled):
    launch(check_against_one_rank, main_gradients(1), compiled, processes=2, device="cpu")


def test_a_run_listens_on_loopback_only_ends_with_a_dead_peer_and_continues_on_one_rank(tmp_path):
    process = start(*TINY, "--gpus=2", "--kimg=100", "--tick=0.008", "--snap=1", f"--run-dir={tmp_path}")
    try:
        wait_until(lambda: tick_count(tmp_path) >= 3, process)
        ranks = [psutil.Process(process.pid), second_rank(psutil.Process(process.pid))]
        listening = {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == "LISTEN"}
        assert listening and listening <= {"127.0.0.1", "::1"}
        ranks[1].kill()
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    assert process.returncode == 1
    assert "lost contact" in output and "Traceback" not in output
    kimg = int(states(tmp_path)[-1].stem[-12:]) / 1000
    assert (
        f"from {kimg:g} kimg"
        in invoke("train", f"--resume={tmp_path}", "--gpus=1", f"--kimg={kimg + 0.01}").stdout
    )


@pytest.mark.slow
def test_a_frozen_peer_ends_the_job(tmp_path):
    process = start(
        *TINY,
        "--gpus=2",
        "--kimg=100",
        f"--run-dir={tmp_path}",
        env=os.environ | {"FRUGAN_PEER_TIMEOUT": "5"},
    )
    wait_until(lambda: tick_count(tmp_path), process)
    frozen = second_rank(psutil.Process(process.pid))
    frozen.suspend()
    try:
        assert process.wait(30) == 1
    finally:
        frozen.kill()
    assert "lost contact with rank 1 for 5 s" in process.communicate()[0]


def slurm_task(rank, port):
    step = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NUM_TASKS": "3",
    }
    return (
        os.environ | step | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "MASTER_PORT": str(port)}
    )


def test_three_tasks_meet_from_slurms_variables(tmp_path):
    port, flags = free_port(), [*TINY, "--batch=6", "--kimg=0.03", f"--outdir={tmp_path}"]
    tasks = [start(*flags, env=slurm_task(rank, port)) for rank in range(3)]
    outputs = [task.communicate()[0] for task in tasks]
    assert [task.returncode for task in tasks] == [0, 0, 0], outputs
    assert "on 3 cpu processes" in outputs[0]
    (run_dir,) = tmp_path.iterdir()
    assert ticks(run_dir)[0]["Loss/scores/real"]["num"] == 6


def test_a_missing_peer_ends_the_job_with_a_message(tmp_path):
    env = slurm_task(0, free_port()) | {"FRUGAN_JOIN_TIMEOUT": "1"}
    assert (
        "did not meet all 3 ranks"
        in run("train", *TINY, "--batch=6", f"--outdir={tmp_path}", ok=False, env=env).stderr
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_two_torchrun_nodes_train_evaluate_resume_and_fail_together(tmp_path):
    def nodes(*flags):
        rendezvous = [
            "--nnodes=2",
            "--nproc-per-node=1",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *rendezvous]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        script = command("train", *TINY, *flags)[1:]
        return [
            subprocess.Popen([*torchrun, f"--node-rank={n}", *script], cwd=ROOT, env=env, **pipes)
            for n in (0, 1)
        ]

    def finish(processes):
        outputs = [process.communicate()[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], outputs

    run_dir = tmp_path / "run"
    finish(nodes("--kimg=0.004", "--metrics=fid_clip", "--num-gen=8", f"--run-dir={run_dir}"))
    assert json.loads((run_dir / "metric-fid_clip.jsonl").read_text())["results"]["fid_clip"] > 0
    finish(nodes("--kimg=0.06", f"--run-dir={run_dir}"))
    run("train", *TINY, "--gpus=2", "--kimg=0.06", f"--run-dir={tmp_path / 'whole'}")
    assert_same_state(run_dir, tmp_path / "whole")

    written = tick_count(run_dir)
    survivor, doomed = nodes("--kimg=100", "--tick=0.02", f"--run-dir={run_dir}")
    wait_until(lambda: tick_count(run_dir) > written, survivor)
    for process in [*psutil.Process(doomed.pid).children(), psutil.Process(doomed.pid)]:
        process.send_signal(signal.SIGKILL)
    killed_at = time.monotonic()
    assert "lost contact" in survivor.communicate(timeout=60)[0]
    assert survivor.returncode != 0
    print(f"The other node ended {time.monotonic() - killed_at:.1f} s later")
