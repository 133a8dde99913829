"""What every augmentation of D's inputs has in common."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Pipe(nn.Module):
    """A random, differentiable map from [B, C, H, W] to the same shape. A subclass needs only `forward`.

    That is traced once and then replayed: draw with torch, keep shapes static, and branch on no tensor.
    State belongs in buffers that are updated in place, and is then saved with the run.
    """

    #: True for a pipe that D applies to its feature maps; the others see pixels.
    on_features = False
    #: Whether it has `p`, the overfitting controller's response from 0 to 1.
    follows_p = True
    p: Tensor

    def __init__(self) -> None:
        super().__init__()
        if self.follows_p:
            self.register_buffer("p", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def with_timestep(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the timesteps [B, 1] if D is to be told them."""
        return self(x), None

    def adapt(self, overfit_p: Tensor, progress: Tensor) -> None:
        """After each iteration: the controller's p, and the share of the run that is done."""

    def status(self) -> dict[str, Tensor]:
        """Scalars for the log and the report, by name. They are read at the end of each tick."""
        return {}


class Compose(Pipe):
    """Pipes in order. With none it is the identity."""

    follows_p = False

    def __init__(self, pipes: Iterable[Pipe] = ()) -> None:
        super().__init__()
        self.pipes = list(pipes)
        for index, pipe in enumerate(self.pipes):
            self.add_module(str(index), pipe)

    def forward(self, x: Tensor) -> Tensor:
        return self.with_timestep(x)[0]

    def with_timestep(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        timestep = None
        for pipe in self.pipes:
            x, told = pipe.with_timestep(x)
            timestep = timestep if told is None else told
        return x, timestep

    def adapt(self, overfit_p: Tensor, progress: Tensor) -> None:
        for pipe in self.pipes:
            pipe.adapt(overfit_p, progress)

    def status(self) -> dict[str, Tensor]:
        return {name: value for pipe in self.pipes for name, value in pipe.status().items()}
