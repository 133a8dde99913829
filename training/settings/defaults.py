"""Defaults that suit the machine. NVIDIA's would keep a CPU busy for years."""

from collections.abc import Callable

from dnnlib.flags import Kwargs
from dnnlib.sizes import STEP, Size
from training import families
from training.dataset import ImageFolderDataset
from training.families.family import Machine
from training.settings import options

ON_A_CPU = "quick"
MOST_ASPECT = 2  # Unasked. A panorama would make every step several times as slow.
#: Any of these, or a flag of another family, says which model to train or how many images to show it.
DECIDING = {"cfg", "resume", "kimg", "cbase", "cmax", "glr", "dlr", "ema_kimg", "p", "augpipe"}


def preset_for_machine(given: Kwargs, machine: Callable[[], Machine]) -> Kwargs:
    """`--cfg`, if the command leaves that to Frugan and the run would train on a CPU."""
    family = families.by_preset()[ON_A_CPU]
    others = {
        each.name for other in families.FAMILIES.values() for each in other.flags if each not in family.flags
    }
    deciding = (DECIDING | others) & given.keys()
    fits = family.sizes[0] <= min(Size.of(given.get("resolution", family.sizes[0]))) <= family.sizes[1]
    if "data" not in given or deciding or not fits or given.get("precision") == "fp16" or machine().has_gpu:
        return {}
    return {"cfg": ON_A_CPU}


def resolution_for_machine(given: Kwargs, data: ImageFolderDataset, machine: Callable[[], Machine]) -> Kwargs:
    """`--resolution`, if the family has a default of its own. `data` is at the size that it supports."""
    family = options.family_of(given)
    if "resolution" in given or (most := family.default_resolution(machine)) is None:
        return {}
    shorter = max(min(most, data.size.level), family.sizes[0])
    stretches = (data.typical_aspect, 1 / data.typical_aspect)
    sides = (STEP * round(shorter * min(max(stretch, 1), MOST_ASPECT) / STEP) for stretch in stretches)
    return {"resolution": Size(*sides).resolution}
