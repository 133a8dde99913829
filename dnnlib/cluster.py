"""This process's place in a job that torchrun or srun started, from their variables."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    launcher: str
    rank: int
    world_size: int
    local_rank: int


def launched_place() -> Place | None:
    """None for a process that was started alone."""
    env = os.environ
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        return Place("torchrun", int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    # SLURM_NTASKS would not do: a batch script has it too, and is one process.
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        return Place("srun", int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]))
    return None
