"""What a family of models tells the rest of Frugan about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import click

from dnnlib import UserError
from dnnlib.flags import Flags, Kwargs, option
from dnnlib.sizes import Size, size_in
from training.augment.catalogue import NOISE_ON_PIXELS

FEATURES_WEIGHTS = option("--features-weights", str, "A local weights file for the feature network", "FILE")


@dataclass(frozen=True)
class Preset:
    """The defaults of one `--cfg`. A family adds its own fields."""

    kimg: float = 25000
    minutes: float | None = None  # If given, the length is this and not `kimg`.
    metrics: tuple[str, ...] = ("fid50k_full",)
    tick: float = 4
    snap: int = 50
    batch: int = 32
    batch_gpu: int | None = None  # Samples per pass; None is a rank's whole share.
    lr: float = 0.002
    d_lr: float | None = None  # If it is not `lr`.
    ema_kimg: float | None = 10  # Half-life; None scales it with the batch.
    always_ramps: bool = False  # Whether the EMA's ramp also bounds a half-life that the user gives.
    aug: tuple[str, ...] = ("ada",)
    target: float = 0.6
    ada_kimg: float = 500
    cutout_ratio: float = 0.5
    #: Whether it may default to bf16: it is no paper's, and a paired run has shown that it learns as well.
    learns_in_bf16: bool = False


def ema_kimg_for(batch: int) -> float:
    """A half-life of 312.5 iterations."""
    return batch * 10 / 32


def largest_divisor(number: int, limit: int) -> int:
    return max(n for n in range(1, min(number, limit) + 1) if number % n == 0)


class Network(NamedTuple):
    """A file names a network by its `kind` alone, so it cannot make Frugan import anything else."""

    kind: str
    class_name: str


@dataclass(frozen=True)
class Optimiser:
    """`factor` scales the learning rate, and so does `schedule`, as a function of the kimg shown."""

    class_name: str = "torch.optim.Adam"
    arguments: Mapping[str, Any] = field(default_factory=lambda: {"betas": (0.0, 0.99)})
    factor: float = 1
    schedule: Callable[[float], float] | None = None


@dataclass(frozen=True)
class DataFacts:
    """What the settings need to know about the training set."""

    name: str
    kwargs: Kwargs
    content_hash: str
    size: int  # Mirrored copies included.
    picture: Size
    channels: int
    label_dim: int

    @property
    def image_shape(self) -> Kwargs:
        """The arguments that every network takes."""
        return {"c_dim": self.label_dim, **self.picture.arguments, "img_channels": self.channels}


class Machine(NamedTuple):
    has_gpu: bool
    cores: int


class Architecture(NamedTuple):
    """The arguments of G and of D."""

    G: Kwargs
    D: Kwargs


class Source(NamedTuple):
    """A model to fine-tune."""

    location: str  # Without secrets.
    G_kind: str
    architecture: Architecture  # D's is empty if the file has no D that goes with its G.


OwnPreset = TypeVar("OwnPreset", bound=Preset)


@dataclass(frozen=True)
class Request(Generic[OwnPreset]):
    """What is asked of a family for a new run."""

    flag: Flags
    preset: OwnPreset
    data: DataFacts
    augs: list[str]
    batch_gpu: int


class Family(Generic[OwnPreset]):
    """A subclass gives the first five attributes, and overrides whichever of the rest differ.

    G is called as `G(z, c, noise_mode=...)`. It has `z_dim` and `abilities`. G and D both have `c_dim`,
    `img_resolution`, `img_channels`, and `init_kwargs`, the JSON values that build them again. They get
    `img_size` too, a width and a height, unless the pictures are squares of a power of two.
    """

    name: ClassVar[str]
    G: ClassVar[Network]
    D: ClassVar[Network]
    loss: ClassVar[str]
    presets: Mapping[str, OwnPreset]

    optimisers: ClassVar[Mapping[str, Optimiser]] = {"G": Optimiser(), "D": Optimiser()}
    sizes: ClassVar[tuple[int, int]] = (8, 4096)  # The least and the greatest shorter side.
    noise: ClassVar[Mapping[str, Kwargs]] = {  # The forward process of each noise method.
        "dani": NOISE_ON_PIXELS | {"t_min": 5},
        "diffusion": NOISE_ON_PIXELS | {"t_min": 10},
        "gauss": {"on_features": False, "sigma": 0.05},
    }
    flags: ClassVar[tuple[click.Option, ...]] = ()
    why_unused: ClassVar[Mapping[str, str]] = {}  # For flags that a user might expect to act.
    #: Whether `--batch` leaves the preset's pass size as it is.
    keeps_pass_size: ClassVar[bool] = True
    #: Whether fine-tuning keeps what the source draws, so that the EMA needs no ramp.
    finetuning_keeps_samples: ClassVar[bool] = True
    why_no_fp16: ClassVar[str | None] = None
    cpu_compiles_from: ClassVar[float] = 50e6  # Pixels shown to each process, from which that is repaid.
    smoke_flags: ClassVar[str] = ""  # What shrinks its networks for `reproduce.py --scale=smoke`.
    #: The flags that a model file decides when fine-tuning, and the argument of D that each sets.
    decided_by_file: ClassVar[Mapping[str, str]] = {}

    def preset(self, name: str, resolution: int, ranks: int) -> OwnPreset:
        return self.presets[name]

    def default_resolution(self, machine: Callable[[], Machine]) -> int | None:
        """The most for the shorter side, if the family takes the photos' own shape.

        Asking for the machine imports torch.
        """
        return None

    def architecture(self, request: Request[OwnPreset]) -> Architecture:
        return Architecture(request.data.image_shape, request.data.image_shape)

    def loss_arguments(self, request: Request[OwnPreset]) -> Kwargs:
        return {}

    def pipe_arguments(self, name: str, request: Request[OwnPreset]) -> Kwargs:
        """Those that differ from the pipe's usual ones."""
        return {}

    def follows_controller(self, loss_arguments: Kwargs) -> bool:
        """Whether the loss itself does, whatever the pipes are."""
        return False

    def coupled(self, preset: OwnPreset, pass_size: int) -> int:
        """How many samples of a pass act on each other, as all do under BatchNorm."""
        return pass_size

    def presets_for(self, G_kwargs: Kwargs) -> list[str]:
        """Those that can fine-tune a generator with these arguments."""
        return list(self.presets)

    def adopt(self, source: Source, own: Architecture, given: Mapping[str, Any]) -> Architecture:
        """For fine-tuning: the file's arguments, but for those that follow the data and the flags."""
        if "features_weights" in given:
            raise UserError("--features-weights would have no effect: the model file has its feature network")
        for name, key in self.decided_by_file.items():
            if name in given and source.architecture.D and given[name] != source.architecture.D.get(key):
                raise UserError(
                    f"--{name.replace('_', '-')}={given[name]} conflicts with {source.location}, which has "
                    f"{source.architecture.D.get(key)}; fine-tuning takes the architecture from the file"
                )

        def adopted(theirs: Kwargs, ours: Kwargs) -> Kwargs:
            arguments = (theirs or ours) | {"c_dim": ours["c_dim"]}
            if size_in(arguments) == size_in(ours):  # The file may reach that size with other layers.
                return arguments
            arguments.pop("img_size", None)
            return arguments | size_in(ours).arguments

        return Architecture(*map(adopted, source.architecture, own))

    def check(self, networks: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Refuse flags that the built networks cannot honour."""

    def fetch_pretrained(self, D_kwargs: Kwargs, given: Mapping[str, Any]) -> list[Path]:
        """Download what `load_pretrained` will need."""
        return []

    def load_pretrained(self, networks: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """For a new run that starts from no model file."""
