"""The pipes that `--aug` names, and their constants. No torch here."""

from dnnlib import UserError
from dnnlib.flags import Flags, Kwargs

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
    "gauss": "training.augment.gauss.GaussianNoise",
    "dani": "dani.pipe.DANIPipe",
}

NOISE_ON_PIXELS = {"on_features": False, "sigma": 0.05, "t_max": 1000, "beta_end": 0.02, "priority": True}
NOISE_ON_FEATURES = {
    "on_features": True,
    "sigma": 0.5,
    "t_min": 5,
    "t_max": 500,
    "beta_end": 0.01,
    "priority": True,
}
DIFFUSION_CUTOUT_RATIO = 0.2


def ada_arguments(flag: Flags, schedule: str) -> Kwargs:
    kwargs = {"transforms": list(AUGPIPES[flag("augpipe", "bgc")]), "schedule": schedule}
    if schedule != "fixed":
        return kwargs
    if flag("p") is None:
        raise UserError("--aug=fixed needs --p")
    return kwargs | {"p": flag("p")}
