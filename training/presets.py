"""The constants of each `--cfg`, `--augpipe` and method. No torch here: a dry run must be instant."""

from dataclasses import dataclass, replace

_BLIT = ("xflip", "rotate90", "xint")
_GEOM = ("scale", "rotate", "aniso", "xfrac")
_COLOR = ("brightness", "contrast", "lumaflip", "hue", "saturation")
AUGPIPES = {
    "blit": _BLIT,
    "geom": _GEOM,
    "color": _COLOR,
    "filter": ("imgfilter",),
    "noise": ("noise",),
    "cutout": ("cutout",),
    "bg": (*_BLIT, *_GEOM),
    "bgc": (*_BLIT, *_GEOM, *_COLOR),
    "bgcf": (*_BLIT, *_GEOM, *_COLOR, "imgfilter"),
    "bgcfn": (*_BLIT, *_GEOM, *_COLOR, "imgfilter", "noise"),
    "bgcfnc": (*_BLIT, *_GEOM, *_COLOR, "imgfilter", "noise", "cutout"),
}

DIFFAUGMENT_POLICY = ("color", "translation", "cutout")

ADA_SCHEDULES = {"ada": "adaptive", "fixed": "fixed", "linear": "linear"}
NOISE_METHODS = ("dani", "diffusion")  # Named alone, they follow the preset's own augmentation.
PIPES = dict.fromkeys(ADA_SCHEDULES, "training.augment.ada.AugmentPipe") | {
    "diffaug": "training.augment.diffaug.DiffAugment",
    "diffusion": "training.augment.diffusion.DiffusionPipe",
    "dani": "dani.pipe.DANIPipe",
}
REJECTIONS = {"qaddrs": "qaddrs.loss.QADDRSLoss"}
LOSSES = {
    "stylegan2": "training.loss.stylegan2.StyleGAN2Loss",
    "insgen": "training.loss.insgen.InsGenLoss",
    "projected": "training.loss.projected.ProjectedLoss",
}

_ON_PIXELS = {"on_features": False, "sigma": 0.05, "t_max": 1000, "beta_end": 0.02, "priority": True}
_ON_FEATURES = {
    "on_features": True,
    "sigma": 0.5,
    "t_min": 5,
    "t_max": 500,
    "beta_end": 0.01,
    "priority": True,
}
NOISE_PROCESSES = {
    ("dani", "stylegan2"): _ON_PIXELS | {"t_min": 5},
    ("dani", "insgen"): _ON_PIXELS | {"t_min": 5},
    ("dani", "projected"): _ON_FEATURES,
    ("diffusion", "stylegan2"): _ON_PIXELS | {"t_min": 10},
    ("diffusion", "insgen"): _ON_PIXELS | {"t_min": 10, "t_max": 500, "priority": False},
    ("diffusion", "projected"): _ON_FEATURES,
}
DIFFUSION_MAX_ADA_P = 0.25  # On StyleGAN2.
DIFFUSION_CUTOUT_RATIO = 0.2
DIFFUSION_VIEW_P = 0.2  # InsGen's contrastive views.
EMA_RAMPUP = 0.05  # The half-life is at most this share of the images shown.
FAST_ADA_KIMG = 100  # With diffusion, and when fine-tuning.
REJECT_LAMBDA = 0.25
INSGEN_QUEUE_DIVISOR = 20  # Each queue holds 5% of the training set.
FEATURES = "tf_efficientnet_lite0"
FEATURES_RESOLUTION = 224
DINOV2_METRICS = {"fd_dinov2", "memorization"}


@dataclass(frozen=True)
class Preset:
    backbone: str = "stylegan2"
    kimg: float = 25000
    tick: float = 4
    snap: int = 50
    batch: int = 32
    batch_gpu: int | None = None  # Samples per pass; None is a rank's whole share.
    cbase: int = 32768
    cmax: int | None = 512
    lr: float = 0.002
    ema_kimg: float | None = 10  # Half-life; None scales it with the batch.
    always_ramps: bool = False  # Whether `EMA_RAMPUP` also bounds a half-life that the user gives.
    aug: tuple[str, ...] = ("ada",)
    target: float = 0.6
    ada_kimg: float = 500
    policy: tuple[str, ...] = DIFFAUGMENT_POLICY
    cutout_ratio: float = 0.5
    # StyleGAN2 and InsGen:
    latent_dim: int = 512
    mapping_layers: int = 8
    deviation_group: int = 4
    d_architecture: str = "resnet"
    gamma: float = 10
    pl_weight: float = 2
    style_mixing_prob: float = 0.9
    # Projected GAN:
    lite: bool = False


_PAPER256 = Preset(batch=64, batch_gpu=8, deviation_group=8, cbase=16384, lr=0.0025, gamma=1, ema_kimg=20)
_FASTGAN = Preset(
    backbone="projected",
    batch=64,
    batch_gpu=32,
    cmax=None,
    lr=0.0002,
    ema_kimg=None,
    always_ramps=True,
    aug=("diffaug",),
    cutout_ratio=0.2,
    target=0.45,
    ada_kimg=100,
)
PRESETS = {
    "auto": Preset(mapping_layers=2, always_ramps=True),  # Completed by `preset_for`.
    "stylegan2": Preset(batch_gpu=4),
    "paper256": _PAPER256,
    "paper512": replace(_PAPER256, cbase=32768, gamma=0.5),
    "paper1024": Preset(batch_gpu=4, gamma=2),
    "cifar": Preset(
        kimg=100000,
        batch=64,
        batch_gpu=32,
        deviation_group=32,
        lr=0.0025,
        gamma=0.01,
        ema_kimg=500,
        always_ramps=True,
        mapping_layers=2,
        pl_weight=0,
        style_mixing_prob=0,
        d_architecture="orig",
    ),
    "low_shot": Preset(kimg=300, batch=8, mapping_layers=2, aug=("diffaug",)),
    "insgen": replace(_PAPER256, backbone="insgen"),
    "fastgan": _FASTGAN,
    "fastgan_lite": replace(_FASTGAN, lite=True),
    "demo": Preset(
        kimg=16,
        tick=1,
        snap=4,
        batch=8,
        cbase=256,
        cmax=32,
        latent_dim=32,
        mapping_layers=2,
        lr=0.008,
        gamma=0.5,
        pl_weight=0,
        style_mixing_prob=0,
        ema_kimg=0.5,
        always_ramps=True,
        aug=(),
        target=0.3,
        ada_kimg=20,
    ),
}


def ema_kimg_for(batch: int) -> float:
    """A half-life of 312.5 iterations."""
    return batch * 10 / 32


def preset_for(name: str, resolution: int, ranks: int) -> Preset:
    if name != "auto":
        return PRESETS[name]
    per_rank = max(min(4096 // resolution, 32, 64 // ranks), 1)
    batch = per_rank * ranks
    return replace(
        PRESETS[name],
        batch=batch,
        deviation_group=min(per_rank, 4),
        cbase=32768 if resolution >= 512 else 16384,
        lr=0.002 if resolution >= 1024 else 0.0025,
        gamma=0.0002 * resolution**2 / batch,
        ema_kimg=ema_kimg_for(batch),
    )
