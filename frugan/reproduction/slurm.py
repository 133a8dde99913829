"""Submit a table's unfinished runs as one SLURM job array that requeues itself."""

import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from dnnlib import UserError, atomic_path
from frugan.reproduction.cells import Cell
from frugan.reproduction.runner import Runner
from frugan.reproduction.tables import spell_flags

REPRODUCE = Path(__file__).resolve().parents[2] / "reproduce.py"
CPUS_PER_GPU = 4

# A bare job number would not do for scontrol: the last task's is that of the whole array.
SCRIPT = """\
#!/bin/bash
#SBATCH --job-name=frugan
#SBATCH --array=0-{last}
#SBATCH --nodes=1
#SBATCH --ntasks=1
{resources}
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%A_%a.log

case "$SLURM_ARRAY_TASK_ID" in
{cases}
esac
cd {workdir} || exit
srun --cpus-per-task="${{SLURM_CPUS_PER_TASK:-1}}" {command} "${{cell[@]}}"
status=$?
if [ "$status" -eq 75 ]; then
    scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_${{SLURM_ARRAY_TASK_ID}}"
fi
exit "$status"
"""


def job_script(runner: Runner, cells: Sequence[Cell]) -> str:
    """One task for each run, with all the rows that score it."""
    runs: dict[Path, list[Cell]] = {}
    for cell in cells:
        runs.setdefault(cell.run_dir, []).append(cell)
    cases = []
    for index, (first, *rest) in enumerate(runs.values()):
        rows = [f"--rows={cell.row.id}" for cell in (first, *rest)]
        filters = [*rows, f"--datasets={first.dataset.name}", f"--seeds={first.seed}"]
        cases.append(f"    {index}) cell=({shlex.join(filters)}) ;;")

    selection, root = runner.selection, runner.data.folder
    command = [sys.executable, str(REPRODUCE), "run", selection.table.address, f"--scale={selection.scale}"]
    command += [f"--outdir={selection.outdir}", *([f"--data-root={root}"] if root else [])]
    processes = int(runner.machine.get("--gpus") or 1)
    resources = [f"--cpus-per-task={processes}"]
    if runner.machine.get("--device") != "cpu":
        resources = [f"--cpus-per-task={CPUS_PER_GPU * processes}", f"--gres=gpu:{processes}"]
    return SCRIPT.format(
        last=len(cases) - 1,
        resources="\n".join(f"#SBATCH {option}" for option in resources),
        cases="\n".join(cases),
        workdir=shlex.quote(str(Path.cwd())),
        command=shlex.join([*command, *spell_flags(runner.machine)]),
    )


def submit(runner: Runner, cells: Sequence[Cell], options: Sequence[str]) -> str:
    """`options` go to sbatch, and override the script's. Returns what to tell the user."""
    folder = runner.selection.outdir / "slurm"
    script = folder / f"{runner.selection.table.collection}-{time.time_ns()}.sh"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_path(script) as partial:
            partial.write_text(job_script(runner, cells), encoding="utf-8", errors="surrogateescape")
        done = subprocess.run(["sbatch", *options, script.name], cwd=folder, capture_output=True, text=True)
    except OSError as error:
        raise UserError(f"cannot submit the jobs: {error.filename}: {error.strerror}") from error
    if done.returncode:
        raise UserError(f"sbatch refused {script}: {' '.join(done.stderr.split())}")
    return f"{done.stdout.strip()}. The script and the logs are in {folder}"
