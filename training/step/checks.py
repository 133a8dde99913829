"""Whether a faster way of running a phase does what the plain way does. All ranks call these together.

Rounding flips activations and rankings, so the two never agree exactly, and in bf16 an honest tensor can
be half wrong. But rounding errs anew with each draw of the latents, and a fault stays.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_utils import distributed
from training.step.trainer import Trainer

Tensors = dict[str, Tensor]
Way = Callable[[], Tensors]  # It runs the phase, and gives the gradient of each parameter.

TOLERANCE = {"fp32": 0.02, "fp16": 0.1, "bf16": 0.2}  # Of a tensor's norm.
# Projected GAN's gradient can move 1% when z moves by a millionth. So an error also passes within a few
# times of what rounding the weights and the reals does to the plain way.
ROUNDING = {"fp32": 1e-6, "fp16": 5e-4, "bf16": 4e-3}
ROUNDING_MARGIN = 3
VANISHED = 0.01  # Of a tensor's norm. No rounding explains that.
UNRELATED = 0.9  # Nor this error in the whole gradient. Zeros have an error of 1.
NEGLIGIBLE = 1e-6  # Of the whole gradient's norm, or of a buffer's: what is left where terms cancel.
DRAWS = 4
LEAST_EFFECT = 0.01  # Of the whole gradient, from which a method is seen to act in a phase.
LEAST_RESPONSE = 0.25  # Of its effect on the plain way.
TRIAL_P = 0.9
TRIAL_STEPS = 3  # For N to leave 0.
WHOLE = "the gradient"


class Disagreement(ArithmeticError):
    """All ranks raise it together."""


@contextmanager
def trial(trainer: Trainer, optimising: bool = True) -> Iterator[Callable[[int], None]]:
    """A rehearsal in which the methods act. At a new run's p = 0, a check would pass over all of them."""
    with trainer.rehearsal(optimising) as restart:

        def restart_with_methods(draw: int) -> None:
            restart(draw)
            for _ in range(TRIAL_STEPS):
                trainer.loss.controller.p.fill_(TRIAL_P)
                trainer.loss.after_step(trainer.loss.controller.p)

        restart_with_methods(0)
        yield restart_with_methods


def require_agreement(trainer: Trainer, fast: Way, plain: Way, optimising: bool) -> None:
    """In the gradient of each parameter, in what each buffer gains, and in the response to each method."""
    with trial(trainer, optimising) as restart:
        comparison = _Comparison(trainer, restart, fast, plain)
        suspects: dict[str, str] | None = None
        for draw in range(DRAWS):
            suspects = comparison.faults(draw, suspects)
            if not suspects:
                return
    assert suspects
    raise Disagreement(next(iter(suspects.values())))


@dataclass
class _Comparison:
    trainer: Trainer
    restart: Callable[[int], None]
    fast: Way
    plain: Way

    def faults(self, draw: int, suspects: dict[str, str] | None) -> dict[str, str]:
        """A sentence for each tensor or method that is amiss in this draw too."""
        expected, actual = (self._outcome(way, draw) for way in (self.plain, self.fast))
        if broken := _on_any_rank({name: name for name in _newly_broken(actual, expected)}):
            raise Disagreement(f"{next(iter(broken))} is not finite")
        found = self._wrong_tensors(draw, actual, expected, suspects)
        for name, strength in _strengths(self.trainer).items():
            if not found and (suspects is None or name in suspects):
                found = self._ignored(name, strength, draw, actual, expected)
        return found

    def _wrong_tensors(
        self, draw: int, actual: Tensors, expected: Tensors, suspects: dict[str, str] | None
    ) -> dict[str, str]:
        sizes, errors, found_sizes = _norms(expected), _distances(actual, expected), _norms(actual)
        scales = _norms(self._buffers)
        doubtful = {
            name: f"{name} differs from the plain path's by {errors[name] / max(size, 1e-30):.2g}"
            for name, size in sizes.items()
            if errors[name]
            > TOLERANCE[self.trainer.precision] * size
            + NEGLIGIBLE * (sizes[WHOLE] if name.startswith(WHOLE) else scales[name])
            and (suspects is None or name in suspects)
        }
        if not _on_any_rank(doubtful):
            return {}
        noise = _distances(self._outcome(self.plain, draw, self._round), expected)
        return _on_any_rank(
            {
                name: sentence
                for name, sentence in doubtful.items()
                if errors[name] > ROUNDING_MARGIN * noise[name]
                or found_sizes[name] < VANISHED * sizes[name]
                or (name == WHOLE and errors[name] > UNRELATED * sizes[name])
            }
        )

    def _ignored(
        self, name: str, strength: Tensor, draw: int, actual: Tensors, expected: Tensors
    ) -> dict[str, str]:
        """Each way is compared with itself, so rounding cannot hide that one of them lacks a method."""

        def effect(way: Way, before: Tensors) -> float:
            value = strength.clone()
            after = self._outcome(way, draw, strength.zero_)
            strength.copy_(value)  # It may be no part of the state.
            return _distances(after, before)[WHOLE]

        wanted = effect(self.plain, expected)
        if not distributed.any_rank(wanted > LEAST_EFFECT * _norms(expected)[WHOLE])[0]:
            return {}
        ignored = effect(self.fast, actual) < LEAST_RESPONSE * wanted
        return _on_any_rank({name: f"{name} has no effect on it"} if ignored else {})

    def _outcome(self, way: Way, draw: int, change: Callable[[], object] | None = None) -> Tensors:
        self.restart(draw)
        if change:
            change()
        before = {name: buffer.clone() for name, buffer in self._buffers.items()}
        gradients = {f"the gradient of {name}": value for name, value in way().items()}
        gains = {name: buffer.float() - before[name].float() for name, buffer in self._buffers.items()}
        return gradients | gains

    @cached_property
    def _buffers(self) -> Tensors:
        """Those of the state. The others are constants, or follow from the data."""
        state = self.trainer.loss.state_dict()
        return {name: buffer for name, buffer in self.trainer.loss.named_buffers() if name in state}

    def _round(self) -> None:
        """Put every weight and real a rounding error off, without drawing a random number."""
        for tensor in (*self.trainer.loss.parameters(), self.trainer.inputs.real):
            pattern = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape).cos()
            tensor.mul_(1 + ROUNDING[self.trainer.precision] * pattern)


def _strengths(trainer: Trainer) -> Tensors:
    """The scalars through which the methods act, such as each pipe's p and QADDRS's N."""
    return {
        name: buffer
        for name, buffer in trainer.loss.named_buffers()
        if buffer.ndim == 0 and "." in name and name.partition(".")[0] not in ("G", "D", "controller")
    }


def _newly_broken(actual: Tensors, expected: Tensors) -> list[str]:
    """fp16 can overflow in the plain way too, and then spreads through a tensor as the sums are ordered."""
    broken = torch.stack(
        [expected[name].isfinite().all() & ~x.isfinite().all() for name, x in actual.items()]
    )
    return [name for name, is_broken in zip(actual, broken.tolist(), strict=True) if is_broken]


def _norms(tensors: Tensors) -> dict[str, float]:
    return _with_whole({name: x.float().nan_to_num(0, 0, 0).norm() for name, x in tensors.items()})


def _distances(first: Tensors, second: Tensors) -> dict[str, float]:
    return _with_whole({name: (x - second[name]).nan_to_num_(0, 0, 0).norm() for name, x in first.items()})


def _with_whole(norms: Tensors) -> dict[str, float]:
    each = dict(zip(norms, torch.stack([*norms.values()]).tolist(), strict=True))
    return {WHOLE: sum(norm**2 for name, norm in each.items() if name.startswith(WHOLE)) ** 0.5} | each


def _on_any_rank(findings: dict[str, str]) -> dict[str, str]:
    return {name: text for each in distributed.gather_objects(findings) for name, text in each.items()}
