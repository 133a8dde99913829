"""Whole iterations: on the meta device, against a plain loop, and compiled."""

import copy
import gc
import uuid

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.synthetic import random_batch
from tests.builders import PROJECTED, gradient_of, phase_named, set_p, trainer_for
from tests.helpers import relative_error
from torch_utils.compiled import compile_module
from torch_utils.ops import cpu_conv
from training.loss.insgen import ContrastiveHead
from training.step import acceleration

BACKBONES = {
    "auto": {"resolution": 8},
    "low_shot": {"cfg": "low_shot", "resolution": 8},
    "insgen": {"cfg": "insgen", "resolution": 8},
    "fastgan": PROJECTED | {"cfg": "fastgan"},
    "fastgan_lite": PROJECTED,
}


@pytest.mark.parametrize("reject", [None, "qaddrs"])
@pytest.mark.parametrize("aug", [None, "noaug", "diffaug", "diffusion", "dani"])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_whole_iteration_reads_nothing_on_the_host(backbone, aug, reject):
    trainer = trainer_for("meta", **BACKBONES[backbone], aug=aug and [aug], reject=reject)
    trainer.step(*random_batch(trainer))
    assert trainer.iteration == 1
    assert all(phase.last_milliseconds() for phase in trainer.phases)


def test_the_meta_device_also_takes_labels_rounds_and_every_transform():
    trainer = trainer_for(
        "meta", label_dim=3, batch_gpu=2, aug=["diffaug", "ada", "dani"], augpipe="bgcfnc", reject="qaddrs"
    )
    trainer.step(*random_batch(trainer))
    assert all(phase.last_milliseconds() for phase in trainer.phases)


def test_adam_schedule_and_ema_match_a_plain_loop():
    trainer = trainer_for(resolution=8, glr=0.01, dlr=0.02, ema_kimg=0.002)
    plain = {name: [p.clone() for p in trainer.networks[name].parameters()] for name in ("G", "D")}
    ema = [p.clone() for p in plain["G"]]
    adams = {
        name: torch.optim.Adam(plain[name], lr * c, (0.0, 0.99**c))
        for name, lr, c in (("G", 0.01, 4 / 5), ("D", 0.02, 16 / 17))
    }
    ran = []
    for phase in trainer.phases:

        def spy(phase=phase, gradient=phase.mean_gradient):
            flat, weights = gradient(), plain[phase.name[0]]
            for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
                weight.grad = part.view_as(weight).clone()
            adams[phase.name[0]].step()
            ran.append((trainer.iteration, phase.name))
            return flat

        phase.mean_gradient = spy
    for iteration in range(17):
        trainer.step(*random_batch(trainer, iteration))
        decay = 0.5 ** (4 / max(min(2, 0.05 * 4 * iteration), 1e-8))
        ema = [decay * old + (1 - decay) * new for old, new in zip(ema, plain["G"], strict=True)]
    assert [i for i, name in ran if name == "Greg"] == [0, 4, 8, 12, 16]
    assert [i for i, name in ran if name == "Dreg"] == [0, 16]
    flat = torch.nn.utils.parameters_to_vector
    for name, expected in (plain | {"G_ema": ema}).items():
        for ours, theirs in zip(trainer.networks[name].parameters(), expected, strict=True):
            torch.testing.assert_close(flat([ours]), flat([theirs]), rtol=1e-5, atol=1e-5)


def test_a_batch_of_one_trains():
    trainer = trainer_for(batch=1)
    assert gradient_of(trainer, "Greg").norm() > 0


def test_nonfinite_gradients_are_counted_and_leave_the_weights_finite():
    trainer = trainer_for()
    phase = phase_named(trainer, "Dmain")
    phase.gradient = lambda *batch: [
        output * factor for output, factor in zip(phase.eager(*batch), (torch.nan, 1), strict=True)
    ]
    trainer.step(*random_batch(trainer))
    assert trainer.stats.take()["Progress/nonfinite_steps"]["mean"] == 1 / 4
    assert all(tensor.isfinite().all() for tensor in trainer.tensors().values())


def test_contrastive_head_is_infonce_over_a_fifo_queue():
    head, features = ContrastiveHead(6, queue_size=5), torch.randn(2, 3, 6)
    torch.nn.init.normal_(head.live[0].weight)
    old = copy.deepcopy(head)
    losses = head(*features)
    assert (
        relative_error(head.momentum[0].weight, 0.999 * old.momentum[0].weight + 0.001 * old.live[0].weight)
        < 1e-6
    )
    q, k = F.normalize(head.live(features[0])), F.normalize(head.momentum(features[1]))
    positive = torch.exp((q * k).sum(1) / 0.2)
    assert (
        relative_error(losses, -torch.log(positive / (positive + torch.exp(q @ old.queue.T / 0.2).sum(1))))
        < 1e-5
    )
    head.enqueue(features[1])
    assert relative_error(head.queue, torch.cat([old.queue[3:], k])) < 1e-6
    head.enqueue(features.flatten(0, 1))
    assert relative_error(head.queue, head.key(features.flatten(0, 1)[:5])) < 1e-6


def test_linear_schedule_reaches_0_6_at_the_end():
    trainer = trainer_for(cfg="insgen", resolution=8, aug=["linear"], kimg=0.008)
    for expected in (0.3, 0.6):
        trainer.step(*random_batch(trainer))
        assert trainer.status()["Progress/augment"] == pytest.approx(expected) == trainer.loss.views.p


def test_minimal_filtering_keeps_the_gradient_of_r1():
    trainer = trainer_for(cbase=1024, cmax=64, aug=["noaug"])
    trainer.begin(*random_batch(trainer))
    phase = phase_named(trainer, "Dreg")
    graph = make_fx(phase.eager, cpu_conv.DECOMPOSITIONS)(*trainer.inputs)
    assert "convolve_rows" in graph.code and "correlate_rows" in graph.code
    assert relative_error(graph(*trainer.inputs)[0], phase.eager(*trainer.inputs)[0]) < 1e-3


@pytest.mark.parametrize("fault", ["raises", "miscompiles"])
def test_a_failed_compilation_says_so_and_trains_eagerly(fault, monkeypatch):
    def compile_badly(module, example, identity):
        if fault == "raises":
            raise RuntimeError("no compiler\nand a long story")
        return lambda *batch: [-output for output in module(*batch)]

    monkeypatch.setattr(acceleration, "compile_module", compile_badly)
    eager, failed, lines = trainer_for(), trainer_for(compile="on"), []
    failed.begin(*random_batch(failed))
    acceleration.accelerate(failed, lines.append)
    cause = "no compiler" if fault == "raises" else "differs from the plain path's by 2"
    assert sum(line.endswith(cause) for line in lines) == 4
    for trainer in (eager, failed):
        trainer.step(*random_batch(trainer))
    assert all(torch.equal(tensor, failed.tensors()[name]) for name, tensor in eager.tensors().items())


def compiled_error(name, device="cpu", **flags):
    """The worst relative error of the compiled phase: in its gradient, or in any state that it updates."""
    trainer = trainer_for(device, aug=["dani"], reject="qaddrs", **flags)
    for _ in range(2):
        trainer.step(*random_batch(trainer))
    set_p(trainer, 0.8)
    trainer.loss.rejection.count.fill_(1)
    phase, results = phase_named(trainer, name), []
    for compiled in (False, True):
        if compiled:
            assert acceleration.compile_phase(trainer, phase) is None
            assert phase.gradient is not phase.eager
        with trainer.rehearsal():
            results.append([phase.mean_gradient(), *(buffer.clone() for buffer in trainer.loss.buffers())])
    return max(relative_error(compiled, eager) for eager, compiled in zip(*results, strict=True))


@pytest.mark.parametrize("name", ["Gmain", "Greg", "Dmain", "Dreg"])
def test_compiled_gradients_match_eager_ones(name):
    assert compiled_error(name, resolution=8) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "name"),
    [
        (backbone, name)
        for backbone in ("insgen", "low_shot", "fastgan", "fastgan_lite")
        for name in ("Gmain", "Dmain", *(() if "fastgan" in backbone else ("Greg", "Dreg")))
    ],
)
def test_compiled_gradients_match_eager_ones_on_the_other_backbones(backbone, name):
    assert compiled_error(name, **BACKBONES[backbone]) < 1e-3


def test_a_later_start_loads_a_phase_with_its_constants(monkeypatch):
    class Mixing(torch.nn.Linear):
        def forward(self, x):
            return [super().forward(x) * torch.tensor([[1.0, 2, 3], [4, 5, 6]]) + torch.tensor([7.0, 8, 9])]

    module, x, name = Mixing(3, 3), torch.randn(2, 3), uuid.uuid4().hex
    compile_module(module, [x], name)
    monkeypatch.setattr("torch_utils.compiled.traced", None)
    torch.testing.assert_close(compile_module(module, [x], name)(x)[0], module(x)[0])


def test_a_failed_compilation_leaves_the_collector_and_sympy_as_they_were():
    class Broken(torch.nn.Linear):
        def forward(self, x):
            raise ValueError("broken")

    with pytest.raises(ValueError, match="broken"):
        compile_module(Broken(1, 1), [torch.ones(1)])
    assert gc.isenabled()
    assert sympy.simplify("sin(x)**2 + cos(x)**2") == 1
