"""Pipes and losses from the user's own files."""

import importlib
import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import frugan
from benchmarks.synthetic import random_batch
from tests.builders import PROJECTED, phase_named, set_p, trainer_for
from tests.helpers import ROOT, invoke, refusal, relative_error, run
from tests.train_helpers import STYLEGAN2, assert_same_state, states, ticks
from training.data import demo
from training.settings import own_names
from training.step.acceleration import compile_phase

MINE = """
import random
import torch
import frugan

class Dim(frugan.Pipe):
    def forward(self, x):
        return x * (1 - 0.5 * self.p)

class Counting(frugan.Pipe):
    def __init__(self, step=1.0, sides=()):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return x + 0.001 * self.total * torch.rand(len(x), 1, 1, 1)

    def adapt(self, p, progress):
        self.total += self.step

    def status(self):
        return {"Counting/total": self.total, "<seen p>": self.p}

class Squared(frugan.GANLoss):
    def reduce_d_loss(self, losses, logits, real, batch):
        return losses.square().mean()

class Heavier(frugan.GANLoss):
    def __init__(self, weight=2):
        super().__init__()
        self.weight = weight

    def g_penalty(self, logits):
        return self.weight * super().g_penalty(logits)

    def status(self):
        return {"weight": self.weight}
"""
SHORT = [*STYLEGAN2, "--device=cpu", "--batch=4", "--tick=0.016", "--ada-kimg=0.03", "--target=0"]
OWN = [
    "--aug=diffaug,mine:Counting(step=0.5, sides=(1, 2)),mine:Dim",
    "--loss=mine:Squared,mine:Heavier(weight=3)",
]


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "mine.py").write_text(MINE)
    yield tmp_path / "mine.py"
    for name in ("mine", "helper", "helper.ops", "trap"):
        sys.modules.pop(name, None)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_they_follow_p_report_save_state_and_continue_by_the_printed_command(tmp_path, monkeypatch):
    monkeypatch.setattr("frugan_core.overfitting.signs", torch.sigmoid)  # So that p rises.
    invoke("train", *SHORT, *OWN, "--reject=qaddrs", "--run-dir=whole", "--kimg=0.064")
    output = invoke("train", *SHORT, *OWN, "--reject=qaddrs", "--run-dir=parts", "--kimg=0.032").stdout
    hint = next(line for line in output.splitlines() if "To train longer" in line)
    invoke("train", *shlex.split(hint.partition("train.py")[2]))
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    last = ticks(tmp_path / "parts")[-1]
    assert last["Counting/total"]["mean"] == 8 and last["weight"]["mean"] == 3
    assert last["<seen p>"]["mean"] == last["Progress/overfit_p"]["mean"] > 0 and "Progress/reject_N" in last
    assert "Counting/total 8" in (tmp_path / "parts/log.txt").read_text()
    page = (tmp_path / "parts/report.html").read_text()
    assert "Counting/total" in page and "&lt;seen p&gt;" in page and "<seen p>" not in page


@pytest.mark.parametrize("family", [{}, {"cfg": "insgen"}, PROJECTED])
def test_a_reduction_combines_with_the_familys_penalty_and_with_qaddrs(family):
    trainer = trainer_for(**family | {"batch": 8}, loss=["mine:Squared"], reject="qaddrs", reject_fixed=True)
    logits = torch.randn(8, 3, requires_grad=True)
    penalty = torch.relu(1 - logits) if family == PROJECTED else torch.log1p((-logits).exp())
    expected = penalty[logits.mean(1).argsort()[:6]].square().mean()
    actual = trainer.loss.reduce_d_loss(
        trainer.loss.d_penalty(logits), logits, True, trainer.phases[0].rounds[0]
    )
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (actual, expected)))


def test_they_run_on_two_processes_from_the_current_folder(tmp_path):
    run("train", *SHORT, *OWN, "--gpus=2", "--run-dir=run", "--kimg=0.016")
    assert safetensors.torch.load_file(states(tmp_path / "run")[-1])["loss.pixel_pipe.1.total"] == 2


@pytest.mark.slow
def test_they_compile():
    trainer = trainer_for(
        resolution=8, aug=["mine:Counting", "mine:Dim"], loss=["mine:Squared"], reject="qaddrs"
    )
    phase = phase_named(trainer, "Dmain")
    trainer.begin(*random_batch(trainer))
    assert compile_phase(trainer, phase) is None
    set_p(trainer, 0.4)  # Another than it was traced and checked at.
    gradients = []
    for route in (phase.gradient, phase.eager):
        phase.gradient = route
        with trainer.rehearsal():
            gradients.append(phase.mean_gradient())
    assert relative_error(*gradients) < 1e-3


def test_no_run_folder_or_model_file_imports_anything(tmp_path, mine):
    invoke("train", *SHORT, *OWN, "--run-dir=run", "--kimg=0.004")
    del sys.modules["mine"]
    mine.write_text(trap := "open('imported', 'w').close()\nclass Pipe: ...")
    (tmp_path / "trap.py").write_text(trap)
    assert "imports only what the command names" in refusal("train", "--resume=run", "--kimg=1")
    invoke("generate", "--network=run", "--seeds=0", "--outdir=out")
    invoke("generate", f"--network={states(tmp_path / 'run')[-1]}", "--seeds=0", "--outdir=out")
    invoke("report", "run")
    invoke("train", *SHORT[:2], f"--resume={next(tmp_path.glob('run/network-*'))}", "--kimg=0.008")

    invoke("train", *SHORT, "--aug=ada", "--run-dir=plain", "--kimg=0.004")
    options = json.loads((path := tmp_path / "plain/training_options.json").read_text())
    for name in ("trap:Pipe", "trap.Pipe"):
        for change in ({"augment_kwargs": [{"class_name": name}]}, {"loss_classes": [name]}):
            path.write_text(json.dumps(options | change))
            assert "nothing was imported" in refusal("train", "--resume=plain", "--kimg=1")
        path.write_text(json.dumps(options | {"G_kind": name}))
        assert "unknown network type" in refusal("train", "--resume=plain", "--kimg=1")
    assert not (tmp_path / "imported").exists()


def test_a_run_continues_after_an_edit_only_if_it_cannot_matter(mine):
    flags = [*SHORT, "--aug=mine:Dim", "--run-dir=run"]
    invoke("train", *flags, "--kimg=0.004")
    edit(mine, "class Dim(frugan.Pipe):", 'class Dim(frugan.Pipe):  # A comment.\n    """And more."""')
    edit(mine, "losses.square()", "F.relu(losses) * WEIGHT")
    edit(mine, "import torch\n", "import torch, math\nimport torch.nn.functional as F\nWEIGHT = 2\n")
    invoke("train", *flags, "--kimg=0.008")
    edit(mine, "0.5 * self.p", "0.6 * self.p")
    assert "mine:Dim changed" in refusal("train", *flags, "--kimg=0.012")


def test_a_cell_is_stale_once_its_source_or_an_import_of_it_changes(tmp_path, mine):
    (tmp_path / "helper").mkdir()
    (tmp_path / "helper/ops.py").touch()
    (tmp_path / "helper/__init__.py").write_text("STRENGTH = 0.5")
    edit(mine, "import random", "import helper.ops")
    edit(mine, "0.5 * self.p)", "helper.STRENGTH)")
    shutil.copy(demo.pictures(), "faces.zip")
    (tmp_path / "t.toml").write_text(f"""
        flags = "{" ".join(STYLEGAN2)} --kimg=0.008 --metrics=none"
        recipes = {{ plain = {{ flags = "" }}, dim = {{ flags = "--aug=mine:Dim,mine:Counting" }} }}
        [tables.t]
        datasets = ["faces"]
        quantities = {{ kimg = "kimg", total = "Counting/total" }}
        rows = [{{ recipe = "plain" }}, {{ recipe = "dim" }}]
    """)

    def to_do():
        return invoke("reproduce", "run", "t.toml", "--data-root=.").stdout.split()[0]

    assert [to_do(), to_do()] == ["2", "0"]
    (tmp_path / "helper/__init__.py").write_text("STRENGTH = 0.25")
    assert [to_do(), to_do()] == ["1", "0"]
    first, second = (
        safetensors.torch.load_file(states(each)[-1]) for each in tmp_path.glob("reproduced/t/*/dim-*/seed0")
    )
    assert not all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--aug=absent:Dim", "there is no module absent"),
        ("--aug=mine:Absent", "has no Absent"),
        ("--aug=mine.py:Dim", "write the module, as in mine:Dim"),
        ("--aug=mine:Squared", "not a subclass of frugan.Pipe"),
        ("--loss=mine:Dim", "not a subclass of frugan.GANLoss"),
        ("--loss=squared", "does not name a class"),
        ("--aug=mine:Dim(strength=1)", "takes no arguments"),
        ("--loss=mine:Squared(power=1)", "takes no arguments"),
        ("--aug=mine:Counting(stepp=1)", "unexpected keyword argument 'stepp'"),
        ("--aug=mine:Counting(1)", "named literals"),
        ("--aug=mine:Counting(step=open('x', 'w'))", "named literals"),
        ("--aug=mine:Counting(step=1", "does not name a class"),
        ("--loss=mine:Squared,mine:Squared", "twice"),
    ],
)
def test_bad_names(flag, cause, tmp_path):
    assert cause in refusal("train", *SHORT, flag, "--dry-run")


@pytest.mark.parametrize(
    ("base", "body", "cause"),
    [
        ("Pipe", "def forward(self, x) return x", "mine.py, line 3"),
        ("Pipe", "def forward(self, x): return y", "mine.py, line 3: NameError"),
        ("Pipe", "def forward(self, x): return x[:, :, 1:]", "its input's shape"),
        ("Pipe", "def forward(self, x): return x.detach()", "passes no gradient"),
        ("Pipe", "def forward(self, x): return x * random.random()", "Python's random"),
        ("Pipe", "on_features = True", "never called"),
        (
            "Pipe",
            "def adapt(self, p, _): self.level = float(p)\ndef forward(self, x): return x",
            "changes Bad.level",
        ),
        (
            "Pipe",
            "def adapt(self, p, _): self.p = p.clone()\ndef forward(self, x): return x",
            "changes Bad.p",
        ),
        ("Pipe", "def forward(self, x): return x.round()", "passes no gradient"),
        ("Pipe", "def forward(self, x): return self.memory", "AttributeError"),
        ("Pipe", "def forward(self, x): self.p.lerp_(x.mean(), 0.1); return x", "detach"),
        (
            "Pipe",
            "def forward(self, x): vars(self).setdefault('seen', []).append(1); return x",
            "changes Bad.seen",
        ),
        (
            "GANLoss",
            "def phases(self): return [frugan.Phase('A', self.g_main, (frugan.Learner('E', 'G'),))]",
            "`E`",
        ),
        (
            "GANLoss",
            "def d_objective(s, b, f): super().d_objective(b, f); return s.g_objective(b, f)",
            "bypasses",
        ),
        ("GANLoss", "def after_step(self, progress): pass", "super().after_step"),
        ("GANLoss", "def d_objective(self, batch, fake): return self.g_objective(batch, fake)", "bypasses"),
    ],
)
def test_faults_that_would_pass_unnoticed_are_refused_before_the_run(base, body, cause, mine, tmp_path):
    mine.write_text(f"import frugan, random\nclass Bad(frugan.{base}):\n{textwrap.indent(body, '    ')}\n")
    assert cause in refusal(
        "train",
        *SHORT,
        f"--{'aug' if base == 'Pipe' else 'loss'}=mine:Bad",
        "--kimg=0.004",
        "--reject=qaddrs",
    )
    assert not (tmp_path / "training-runs").exists()


def test_two_losses_cannot_share_an_attribute(mine):
    mine.write_text(
        MINE + "class Other(frugan.GANLoss):\n def __init__(self): super().__init__(); self.weight = 5"
    )
    assert "both set self.weight" in refusal("train", *SHORT, "--loss=mine:Heavier,mine:Other")


def test_a_pipe_inside_a_pipe_follows_p_and_a_buffer_may_be_infinite(mine):
    mine.write_text(f"""{MINE}
class Outer(frugan.Pipe):
    def __init__(self):
        super().__init__()
        self.forward, self.inner = (inner := Dim()).__call__, inner
        self.register_buffer("lowest", torch.tensor(torch.inf))
""")
    set_p(trainer := trainer_for(aug=["mine:Outer"]), 0.5)
    assert trainer.loss.pixel_pipe(torch.ones(1)) == 0.75
    invoke("train", *SHORT, "--aug=mine:Outer", "--kimg=0.004")


def test_a_module_edited_after_its_import_never_trains_in_its_old_form(mine, tmp_path):
    sys.path.append(str(tmp_path))
    old = importlib.import_module("mine").Dim
    edit(mine, "x * (1 - 0.5 * self.p)", "x * 0.25")
    with pytest.raises(frugan.UserError, match="edited after Python imported it"):
        frugan.train(aug=old, kimg=0.004)
    assert trainer_for(aug=["mine:Dim"]).loss.pixel_pipe(torch.ones(1)) == 0.25


def test_a_file_with_an_installed_modules_name_is_refused(mine):
    mine.rename("metrics.py")
    assert "rename it" in refusal("train", *SHORT, "--aug=metrics:Dim")


LITERALS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from("abc"), LITERALS))
def test_any_literal_survives_a_list_of_names(arguments):
    name = own_names.OwnName("a.b", "C", arguments)
    first, middle, last = own_names.split(f"ada, {name} ,dani")
    assert (first, own_names.parse(middle), last) == ("ada", name, "dani")


def test_the_examples_run_from_an_installed_wheel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(
            ".*", "tests", "build", "*runs", "*.egg-info", "datasets", "reproduced"
        ),
    )
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", f"--wheel-dir={tmp_path}", source], check=True
    )
    venv.create(home := tmp_path / "home")
    subprocess.run(
        [*pip, f"--python={home}/bin/python", "install", "--no-deps", *tmp_path.glob("*.whl")], check=True
    )
    # The dependencies, without the .pth files that lead to the checkout.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    work = shutil.copytree(source / "examples", tmp_path / "work/examples").parent
    shutil.rmtree(source)
    shutil.copy(demo.pictures(), work / "photos.zip")
    table = work / "examples/compare.toml"
    edit(table, "--kimg=20", "--kimg=0.016")
    edit(table, "--resolution=32", "--resolution=8")
    edit(table, 'score = "--metrics=fd_dinov2 --dinov2=small --num-gen=200"', "")
    edit(table, 'FD-DINOv2 = "fd_dinov2"', 'kimg = "kimg"')
    command = [home / "bin/frugan-reproduce", "run", "examples/compare.toml", "--data-root=.", "--seeds=0"]
    output = subprocess.check_output(command, cwd=work, text=True)
    assert output.count("Finished at") == 6 and "Dim/most" in output and "| + Squared + QADDRS |" in output
    assert "To train longer: frugan-train --resume" in output
    where = subprocess.check_output(
        [home / "bin/python", "-c", "import frugan; print(frugan.__file__)"], cwd=work, text=True
    )
    assert where.startswith(str(home))
    assert all(
        len((work / "examples" / name).read_text().splitlines()) < 30 for name in ("dim.py", "squared.py")
    )
