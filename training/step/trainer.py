"""Everything that training changes, and one iteration of it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dnnlib.sizes import size_of
from frugan_core.loss import Batch, GANLoss, Learner, TrainingSet
from frugan_core.ranks import rank, world_size
from torch_utils import distributed
from torch_utils.averaging import follow
from torch_utils.precision import best_precision, set_precision
from torch_utils.training_stats import Collector
from training.families import FAMILIES
from training.families.family import Optimiser
from training.settings import options, own_code
from training.settings.config import Config
from training.step.assembly import build_loss
from training.step.optimisers import build_optimiser, follow_schedule
from training.step.phases import PhaseGradient, PhaseStep

#: Tensors that each rank updates from its own samples. Averaging them keeps the replicas identical.
RUNNING_AVERAGES = ("w_avg", "running_mean", "running_var")


class Trainer:
    """`draw_labels(count)` gives labels for the fakes, using torch's global stream."""

    def __init__(
        self,
        config: Config,
        networks: Mapping[str, nn.Module],
        device: torch.device,
        draw_labels: Callable[[int], Tensor] | None = None,
    ) -> None:
        self.experiment, self.execution, self.device = config.experiment, config.execution, device
        self.family, self.iteration = FAMILIES[self.experiment.family], 0
        self.stats = Collector()
        self.loss = build_loss(self.experiment, networks["G"], networks["D"])
        self.loss.train().requires_grad_(False).to(device)
        self.G_ema: Any = networks["G_ema"].eval().requires_grad_(False).to(device)
        self.precision = self.execution.precision
        if self.precision == "auto":
            self.precision = best_precision(device, self.loss, options.preset_of(config).learns_in_bf16)
        set_precision(self.loss, self.precision)
        set_precision(self.G_ema, self.precision)

        self._draw_labels, self._attached = draw_labels, False
        self._seed = int(np.random.SeedSequence(self.experiment.random_seed).generate_state(1)[0])
        self._averaged = [
            b.view(-1) for name, b in self.loss.state_dict().items() if name.endswith(RUNNING_AVERAGES)
        ]
        self.inputs = self._allocate_inputs()
        with own_code.blaming(list(self.experiment.own_sources)):
            self._build_phases(self._rounds())

    def _build_phases(self, rounds: list[Batch]) -> None:
        phases = self.loss.phases()
        self._learners = dict.fromkeys(learner for phase in phases for learner in phase.learners)
        self.optimizers = {learner.name: self._optimiser(learner) for learner in self._learners}
        self.phases = [
            PhaseStep(
                PhaseGradient(self.loss, phase),
                rounds,
                [self.optimizers[learner.name] for learner in phase.learners],
                self.stats,
            )
            for phase in phases
        ]

    @property
    def images_shown(self) -> int:
        return self.iteration * self.experiment.batch_size

    @property
    def finished(self) -> bool:
        return self.images_shown >= self.execution.total_images

    @property
    def networks(self) -> dict[str, nn.Module]:
        return {"G": self.loss.G, "D": self.loss.D, "G_ema": self.G_ema}

    @torch.no_grad()
    def study(self, data: TrainingSet) -> None:
        """Let the loss of a new run fit what it needs to the data. All ranks call this together."""
        if type(self.loss).study is not GANLoss.study:
            if rank() == 0:
                self.reseed()
                self.loss.study(data)
            distributed.broadcast_(self.loss.state_dict().values())
            follow(self.G_ema, self.loss.G, 0)
            self._attached = False

    @torch.no_grad()
    def attach(self, data: TrainingSet) -> None:
        """Call once the state is restored, and before any phase runs. It works again only after `study`."""
        if not self._attached:
            self.loss.attach(data)
        self._attached = True

    def use_pass(self, size: int) -> None:
        """Before any phase is compiled or captured."""
        self.execution = replace(self.execution, batch_gpu=size)
        rounds = self._rounds()
        for phase in self.phases:
            phase.rounds = rounds

    def step(self, images: Tensor, labels: Tensor) -> None:
        """One iteration on this rank's share of the batch: uint8 images, and labels."""
        self.begin(images, labels)
        for learner in self._learners:
            follow_schedule(self.optimizers[learner.name], self._recipe(learner), self.images_shown / 1000)
        for phase in self.phases:
            if phase.runs(self.iteration, self.iteration + 1):
                self._draw_latents()
                phase.timed_run()
        self.end()

    def end(self) -> None:
        """What follows an iteration's phases."""
        self._average_running_statistics()
        follow(self.G_ema, self.loss.G, self._ema_decay())
        self.iteration += 1
        progress = min(self.images_shown / self.execution.total_images, 1.0)
        self.loss.after_step(torch.full((), progress, device=self.device))

    def begin(self, images: Tensor, labels: Tensor) -> None:
        self.reseed()
        self.inputs.real.copy_(images).div_(127.5).sub_(1)
        self.inputs.real_c.copy_(labels)

    def reseed(self, ahead: int = 0) -> None:
        """Every iteration and rank has its own stream, so there is no random state to save or disturb."""
        seed = (self._seed + (self.iteration + ahead) * world_size() + rank()) % 2**32
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors that, with `iteration`, decide everything that follows."""
        tensors = self.loss.state_dict(prefix="loss.") | self.G_ema.state_dict(prefix="G_ema.")
        for owner, optimizer in self.optimizers.items():
            for name, parameter in self.loss.get_submodule(owner).named_parameters():
                for key, value in optimizer.state[parameter].items():
                    tensors[f"adam.{owner}.{name}.{key}"] = value
        return tensors

    def load_tensors(self, saved: Mapping[str, Tensor]) -> None:
        """In place, since compiled phases and graphs hold on to the live tensors."""
        for name, tensor in self.tensors().items():
            tensor.copy_(saved[name])

    @contextmanager
    def rehearsal(self, optimising: bool = True) -> Iterator[Callable[[int], None]]:
        """Whatever phases run inside leave no trace, and all start from the same latents and stream.

        Unless `optimising`, the optimisers and the EMA must not move, which spares copying them.
        It gives a function that starts over, with the latents and stream of so many iterations later.
        """
        live = (self.tensors() if optimising else self.loss.state_dict()) | {"real": self.inputs.real}
        saved = {name: tensor.to("cpu", copy=True) for name, tensor in live.items()}

        def restore() -> None:
            for name, tensor in live.items():
                tensor.copy_(saved[name])
            self.stats.discard_pending()

        def restart(ahead: int) -> None:
            restore()
            self.reseed(ahead)
            self._draw_latents()

        self.reseed()
        self._draw_latents()
        try:
            yield restart
        finally:
            restore()

    def status(self) -> dict[str, float]:
        status = {name: float(value) for name, value in self.loss.all_status().items()}
        augment = status["Progress/overfit_p"] if self.experiment.adaptive else 0.0
        return {"Progress/augment": augment} | status

    def _allocate_inputs(self) -> Batch:
        """The buffers that every phase reads."""
        G, share = self.loss.G, self.experiment.batch_size // world_size()
        shapes = [(G.img_channels, *size_of(G).shape), (G.c_dim,), (G.z_dim,), (G.c_dim,)]
        buffers = [torch.zeros(share, *shape, device=self.device) for shape in shapes]
        return Batch._make([*buffers, torch.full((), 0, device=self.device)])

    def _rounds(self) -> list[Batch]:
        """A view of the inputs for each accumulation round."""
        views = zip(*(buffer.split(self.execution.batch_gpu) for buffer in self.inputs[:-1]), strict=True)
        return [Batch._make([*view, self.inputs.round_index + index]) for index, view in enumerate(views)]

    def _recipe(self, learner: Learner) -> Optimiser:
        return self.family.optimisers[learner.optimiser or learner.network]

    def _optimiser(self, learner: Learner) -> torch.optim.Optimizer:
        lr = self.experiment.G_lr if learner.network == "G" else self.experiment.D_lr
        module, recipe = self.loss.get_submodule(learner.name), self._recipe(learner)
        return build_optimiser(recipe, module, lr, learner.lazy_interval, self.device)

    def _draw_latents(self) -> None:
        self.inputs.z.normal_()
        if self.loss.G.c_dim and self._draw_labels:
            labels = self._draw_labels(len(self.inputs.z))
            self.inputs.fake_c.copy_(
                labels.pin_memory() if self.inputs.z.is_cuda else labels, non_blocking=True
            )

    def _average_running_statistics(self) -> None:
        if world_size() > 1 and self._averaged:
            mean = distributed.mean_(torch.cat(self._averaged))
            torch._foreach_copy_(self._averaged, mean.split([len(buffer) for buffer in self._averaged]))

    def _ema_decay(self) -> float:
        half_life = 1000 * self.experiment.ema_kimg
        if self.experiment.ema_rampup is not None:
            half_life = min(half_life, self.experiment.ema_rampup * self.images_shown)
        return 0.5 ** (self.experiment.batch_size / half_life) if half_life else 0.0
