"""Try the user's own pipes and losses once, before the run exists, for faults that would pass unnoticed."""

import pickle
import random
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from dnnlib import UserError
from frugan_core.pipe import Compose, Pipe
from training.settings import own_code
from training.step.checks import trial
from training.step.trainer import Trainer

PLAIN = (bool, int, float, str, type(None), list, dict, set)
BOOKKEEPING = {*vars(torch.nn.Module()), "_followers"}


def check_own_code(trainer: Trainer) -> None:
    """Call after `trainer.begin`, on all ranks. It leaves no trace."""
    names, loss = list(trainer.experiment.own_sources), trainer.loss
    pipes = [pipe for pipe in loss.modules() if isinstance(pipe, Pipe) and not isinstance(pipe, Compose)]
    idle = {pipe for pipe in pipes if type(pipe).with_timestep is Pipe.with_timestep}

    def watch(pipe: Pipe, inputs: tuple[Tensor], output: Any) -> None:
        idle.discard(pipe)
        _check_output(pipe, inputs[0], output)

    reduce, reached = loss.reduce_d_loss, list[Tensor]()

    def watched_reduction(*arguments: Any) -> Tensor:
        term = reduce(*arguments)
        if term.requires_grad:
            term.register_hook(reached.append)
        return term

    alive: list[Tensor] = []
    before, steps = _python_state(trainer, alive), int(loss.controller.iterations)
    with own_code.blaming(names), ExitStack() as stack:
        for pipe in pipes:
            stack.enter_context(pipe.register_forward_hook(watch))
        stack.enter_context(patch.object(loss, "reduce_d_loss", watched_reduction))
        stack.enter_context(trial(trainer, optimising=False))
        if int(loss.controller.iterations) == steps:
            raise UserError("your after_step must call super().after_step(progress), which moves p")
        loss.controller.observations.zero_()
        for phase in trainer.phases:
            phase.mean_gradient()
            if attached := [name for name, buffer in loss.named_buffers() if buffer.requires_grad]:
                raise UserError(
                    f"your code puts a tensor with a gradient into {attached[0]}; detach() it first"
                )
        if not loss.controller.observations or (
            "rejection" in trainer.experiment.loss_kwargs and not reached
        ):
            raise UserError(
                "D's loss bypasses the overfitting controller or QADDRS. Build on the loss that "
                "super().d_objective returns, or override d_penalty or reduce_d_loss instead"
            )
        trainer.status()
        after = _python_state(trainer, alive)
    if idle:
        raise UserError(f"{type(idle.pop()).__name__} is never called; has this D any features?")
    if changed := [name for name in after if before.get(name) != after[name]]:
        raise UserError(
            f"your code changes {changed[0]}, which a compiled step would freeze and a resume would lose. "
            "Draw with torch, keep state in register_buffer, and update it in place, as with copy_ or add_"
        )


def _check_output(pipe: Pipe, x: Tensor, output: Any) -> None:
    if not isinstance(output, Tensor) or output.shape != x.shape:
        raise UserError(f"{type(pipe).__name__} must return a tensor of its input's shape")
    if x.requires_grad and torch.is_grad_enabled():
        slopes = output.requires_grad and torch.autograd.grad(
            output, x, torch.randn_like(output), retain_graph=True, materialize_grads=True
        )
        if not (slopes and slopes[0].any()):
            raise UserError(f"{type(pipe).__name__} passes no gradient back, so G could not learn")


def _python_state(trainer: Trainer, alive: list[Tensor]) -> dict[str, Any]:
    """What the training state does not hold. `alive` keeps its tensors, or a new one could reuse an id."""
    state: dict[str, Any] = {
        "the state of Python's random": random.getstate(),
        "the state of NumPy's random": pickle.dumps(np.random.get_state()),
    }
    for module in trainer.loss.modules():
        attributes = vars(module) | module._buffers
        for name, value in attributes.items():
            key = f"{type(module).__name__}.{name}"
            if isinstance(value, PLAIN) and name not in BOOKKEEPING:
                state[key] = [*state.get(key, ()), repr(value)]
            elif isinstance(value, torch.Tensor):  # Outside the buffers, not even a change in place is saved.
                saved = name in module._buffers
                alive.append(value)
                state[key] = [*state.get(key, ()), (id(value), saved or value._version)]
    return state
