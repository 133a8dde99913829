"""Everything that training changes, and one iteration of it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dnnlib import construct_class_by_name, get_obj_by_name
from torch_utils import distributed
from torch_utils.averaging import follow
from torch_utils.overfitting import OverfittingController
from torch_utils.precision import best_precision, set_precision
from torch_utils.training_stats import Collector
from training.config import Config, Experiment
from training.loss.base import Batch, GANLoss, Learner
from training.snapshots import build_network
from training.step import PhaseGradient, PhaseStep

ADAM_BETA2 = 0.99

#: Buffers that each rank updates from its own samples. Averaging them keeps the replicas identical.
RUNNING_AVERAGES = ("w_avg", "running_mean", "running_var")


def build_networks(experiment: Experiment) -> dict[str, nn.Module]:
    """Fresh G, D and G_ema on the CPU. This seeds the stream that `Trainer` goes on to initialise from."""
    torch.manual_seed(experiment.random_seed)
    G = build_network(experiment.G_kind, experiment.G_kwargs)
    return {"G": G, "D": build_network(experiment.D_kind, experiment.D_kwargs), "G_ema": copy.deepcopy(G)}


def build_loss(experiment: Experiment, G: nn.Module, D: nn.Module) -> GANLoss:
    bases = tuple(get_obj_by_name(name) for name in experiment.loss_classes)
    return type(bases[0].__name__, bases, {})(
        G=G,
        D=D,
        pipes=[construct_class_by_name(**kwargs) for kwargs in experiment.augment_kwargs],
        controller=OverfittingController(experiment.batch_size, experiment.ada_target, experiment.ada_kimg),
        **experiment.loss_kwargs,
    )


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
        self.iteration = 0
        self.stats = Collector()
        self.loss = build_loss(self.experiment, networks["G"], networks["D"])
        self.loss.train().requires_grad_(False).to(device)
        self.G_ema: Any = networks["G_ema"].eval().requires_grad_(False).to(device)
        self.precision = self.execution.precision
        if self.precision == "auto":
            fp16_safe = any(getattr(module, "use_fp16", False) for module in self.loss.modules())
            self.precision = best_precision(device, fp16_safe)
        set_precision(self.loss, self.precision)
        set_precision(self.G_ema, self.precision)

        self._draw_labels = draw_labels
        self._seed = int(np.random.SeedSequence(self.experiment.random_seed).generate_state(1)[0])
        self._averaged = [b for name, b in self.loss.named_buffers() if name.endswith(RUNNING_AVERAGES)]
        self.inputs, rounds = self._allocate_inputs()
        phases = self.loss.phases()
        learners = dict.fromkeys(learner for phase in phases for learner in phase.learners)
        self.optimizers = {learner.name: self._adam(learner) for learner in learners}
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
    def networks(self) -> dict[str, nn.Module]:
        return {"G": self.loss.G, "D": self.loss.D, "G_ema": self.G_ema}

    def step(self, images: Tensor, labels: Tensor) -> None:
        """One iteration on this rank's share of the batch: uint8 images, and labels."""
        self.begin(images, labels)
        for phase in self.phases:
            if self.iteration % phase.interval == 0:
                self._draw_latents()
                phase.timed_run()
        self._average_running_statistics()
        follow(self.G_ema, self.loss.G, self._ema_decay())
        self.iteration += 1
        progress = min(self.images_shown / self.execution.total_images, 1.0)
        self.loss.after_step(torch.full((), progress, device=self.device))

    def begin(self, images: Tensor, labels: Tensor) -> None:
        self.reseed()
        self.inputs.real.copy_(images).div_(127.5).sub_(1)
        self.inputs.real_c.copy_(labels)

    def reseed(self) -> None:
        """Every iteration and rank has its own stream, so there is no random state to save or disturb."""
        seed = (self._seed + self.iteration * distributed.world_size() + distributed.rank()) % 2**32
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
    def rehearsal(self, optimising: bool = True) -> Iterator[None]:
        """Whatever phases run inside leave no trace, and all start from the same latents and stream.

        Unless `optimising`, Adam and the EMA must not move, which spares copying them.
        """
        live = self.tensors() if optimising else self.loss.state_dict()
        saved = {name: tensor.to("cpu", copy=True) for name, tensor in live.items()}
        self.reseed()
        self._draw_latents()
        try:
            yield
        finally:
            for name, tensor in live.items():
                tensor.copy_(saved[name])
            self.stats.discard_pending()

    def status(self) -> dict[str, float]:
        status = {name: float(value) for name, value in self.loss.status().items()}
        augment = status["Progress/overfit_p"] if self.experiment.adaptive else 0.0
        return {"Progress/augment": augment} | status

    def _allocate_inputs(self) -> tuple[Batch, list[Batch]]:
        """The buffers that every phase reads, and a view of them for each accumulation round."""
        G, per_round = self.loss.G, self.execution.batch_gpu
        share = self.experiment.batch_size // distributed.world_size()
        shapes = [(G.img_channels, G.img_resolution, G.img_resolution), (G.c_dim,), (G.z_dim,), (G.c_dim,)]
        buffers = [torch.zeros(share, *shape, device=self.device) for shape in shapes]
        indices = [torch.full((), index, device=self.device) for index in range(share // per_round)]
        views = zip(*(buffer.split(per_round) for buffer in buffers), indices, strict=True)
        return Batch._make([*buffers, indices[0]]), [Batch._make(view) for view in views]

    def _adam(self, learner: Learner) -> torch.optim.Adam:
        lr = self.experiment.G_lr if learner.network == "G" else self.experiment.D_lr
        # A lazy regulariser adds one step per interval, which these scalings cancel (StyleGAN2, App. B).
        scale = learner.lazy_interval / (learner.lazy_interval + 1) if learner.lazy_interval else 1
        parameters = list(self.loss.get_submodule(learner.name).parameters())
        optimizer = torch.optim.Adam(
            parameters,
            lr=lr * scale,
            betas=(0.0, ADAM_BETA2**scale),
            fused=self.device.type != "meta",
            capturable=self.device.type == "cuda",
        )
        # Adam makes its state on its first step. A zero gradient does that and moves nothing.
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        for state in optimizer.state.values():
            state["step"].zero_()
        return optimizer

    def _draw_latents(self) -> None:
        self.inputs.z.normal_()
        if self.loss.G.c_dim and self._draw_labels:
            labels = self._draw_labels(len(self.inputs.z))
            self.inputs.fake_c.copy_(
                labels.pin_memory() if self.inputs.z.is_cuda else labels, non_blocking=True
            )

    def _average_running_statistics(self) -> None:
        if distributed.world_size() > 1 and self._averaged:
            mean = distributed.mean_(torch.cat(self._averaged))
            torch._foreach_copy_(self._averaged, mean.split([len(buffer) for buffer in self._averaged]))

    def _ema_decay(self) -> float:
        half_life = 1000 * self.experiment.ema_kimg
        if self.experiment.ema_rampup is not None:
            half_life = min(half_life, self.experiment.ema_rampup * self.images_shown)
        return 0.5 ** (self.experiment.batch_size / half_life) if half_life else 0.0
