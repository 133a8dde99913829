"""A name for what tracing a phase would give, so that a later start can skip the tracing."""

import hashlib
import inspect
import json
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from frugan_core.ranks import rank, world_size
from torch_utils.ops import kernels
from training.step.trainer import Trainer

ROOT = Path(__file__).parents[2]
TRACED_PACKAGES = ("dani", "frugan_core", "qaddrs", "torch_utils", "training")
TRACED_LIBRARIES = ("timm", "torch")


def identity(trainer: Trainer, phase: str) -> str | None:
    """None where a user's code takes part, since that can depend on anything."""
    classes = {base for module in trainer.loss.modules() for base in inspect.getmro(type(module))}
    origins = {base.__module__.partition(".")[0] for base in classes}
    if origins - {*TRACED_PACKAGES, *TRACED_LIBRARIES, "builtins", "abc", "typing"}:
        return None
    execution, device = trainer.execution, trainer.device
    facts = [
        phase,
        asdict(trainer.experiment) | dict.fromkeys(("description", "random_seed", "finetune_from")),
        [trainer.precision, execution.batch_gpu, kernels.allowed, kernels.failures],
        [torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32],
        [rank(), world_size(), str(device), torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()],
        device.type == "cuda" and torch.cuda.get_device_name(device),
        [sys.version, *(getattr(sys.modules.get(name), "__version__", None) for name in TRACED_LIBRARIES)],
        SOURCE,
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _source_digest() -> str:
    paths = sorted(path for package in TRACED_PACKAGES for path in (ROOT / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


SOURCE = _source_digest()  # As it was imported: a file may be edited while a run starts.
