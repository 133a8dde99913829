"""Whether a faster way of running a phase does what the plain way does. All ranks call these together.

Rounding flips activations and rankings, so the two never agree exactly, and in bf16 an honest tensor can
be half wrong. But rounding errs anew with each draw of the latents, and a fault stays.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from torch_utils import distributed
from training.step.trainer import Trainer

Tensors = dict[str, Tensor]
Findings = dict[str, str]  # A sentence for each tensor or method that is amiss.
Way = Callable[[], Tensors]  # It runs the phase, and gives the gradient of each parameter.

TOLERANCE = {"fp32": 0.02, "fp16": 0.1, "bf16": 0.2}  # Of a tensor's norm.
# Projected GAN's gradient can move 1% when z moves by a millionth. So an error also passes within a few
# times of what rounding the weights and the reals does to the plain way.
ROUNDING = {"fp32": 1e-6, "fp16": 5e-4, "bf16": 4e-3}
ROUNDING_MARGIN = 3
VANISHED = 0.01  # Of a tensor's norm. No rounding explains that.
UNRELATED = 0.9  # Nor this error in the whole gradient. Zeros have an error of 1.
NEGLIGIBLE = 1e-6  # Of the whole gradient's norm, or of a buffer's: what is left where terms cancel.
DRAWS, RECORDED_DRAWS = 4, 2
LEAST_EFFECT = 0.01  # Of the whole gradient, from which a method is seen to act in a phase.
LEAST_RESPONSE = 0.25  # Of its effect on the plain way.
TRIAL_P = 0.999  # N must rise in every draw, and a pipe may divide by 1 - p.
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


class Reference:
    """What a phase gives the plain way. With `optimising`, a way may move the optimisers."""

    def __init__(self, trainer: Trainer, plain: Way, optimising: bool = False) -> None:
        self.trainer, self.plain, self.optimising = trainer, plain, optimising
        self._draws, self._strengths = DRAWS, _strengths(trainer)
        self._recorded: dict[tuple[int, bool], Tensors] = {}

    def draw_first(self) -> None:
        """Run the plain way now, for the first comparison."""
        with trial(self.trainer, self.optimising) as self._restart:
            self._recorded[0, False] = self._expected(0)

    def record(self) -> None:
        """For a way that replays the same kernels, and will leave this one no memory to run in."""
        self._draws, self._strengths = RECORDED_DRAWS, {}
        with trial(self.trainer, self.optimising) as self._restart:
            for key in product(range(self._draws), (False, True)):
                self._recorded[key] = {name: x.cpu() for name, x in self._expected(*key).items()}

    def require_agreement(self, fast: Way) -> None:
        """In each parameter's gradient, in what each buffer gains, and in the response to each method."""
        with trial(self.trainer, self.optimising) as self._restart:
            suspects = self._faults(fast, 0, None)
            for draw in range(1, self._draws):
                suspects = suspects and self._faults(fast, draw, suspects)
        if suspects:
            raise Disagreement(next(iter(suspects.values())))

    def _faults(self, fast: Way, draw: int, suspects: Findings | None) -> Findings:
        """Those of the `suspects` that are amiss in this draw too. At first, all are suspects."""
        expected, actual = self._expected(draw), self._outcome(fast, draw)
        if broken := _on_any_rank({name: name for name in _newly_broken(actual, expected)}):
            raise Disagreement(f"{next(iter(broken))} is not finite")
        found = self._wrong_tensors(draw, actual, expected, suspects)
        for name, strength in self._strengths.items():
            if suspects is None or name in suspects:
                wanted = self._effect(strength, self.plain, draw, expected)
                if distributed.any_rank(wanted > LEAST_EFFECT * _norms(expected)[WHOLE])[0]:
                    ignored = self._effect(strength, fast, draw, actual) < LEAST_RESPONSE * wanted
                    found = _on_any_rank({name: f"{name} has no effect on it"} if ignored else {}) | found
        return found

    def _wrong_tensors(
        self, draw: int, actual: Tensors, expected: Tensors, suspects: Findings | None
    ) -> Findings:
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
        noise = _distances(self._expected(draw, rounded=True), expected)
        # A very small gradient underflows in fp16, at places that depend on what is fused.
        floor = ROUNDING[self.trainer.precision] * sizes[WHOLE]
        return _on_any_rank(
            {
                name: sentence
                for name, sentence in doubtful.items()
                if errors[name] > ROUNDING_MARGIN * noise[name] + floor * name.startswith(WHOLE)
                or found_sizes[name] < VANISHED * sizes[name]
                or (name == WHOLE and errors[name] > UNRELATED * sizes[name])
            }
        )

    def _effect(self, strength: Tensor, way: Way, draw: int, with_it: Tensors) -> float:
        """Each way is compared with itself, so rounding cannot hide that one of them lacks a method."""
        value = strength.clone()
        try:
            return _distances(self._outcome(way, draw, strength.zero_), with_it)[WHOLE]
        finally:
            strength.copy_(value)  # It may be no part of the state.

    def _expected(self, draw: int, rounded: bool = False) -> Tensors:
        if recorded := self._recorded.get((draw, rounded)):
            return {name: x.to(self.trainer.device) for name, x in recorded.items()}
        return self._outcome(self.plain, draw, self._round if rounded else None)

    def _outcome(self, way: Way, draw: int, change: Callable[[], object] | None = None) -> Tensors:
        self._restart(draw)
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


def _on_any_rank(findings: Findings) -> Findings:
    return {name: text for each in distributed.gather_objects(findings) for name, text in each.items()}
