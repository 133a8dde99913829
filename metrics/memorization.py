"""Does the generator copy its training set? A sample is a copy if it is near in pixels or in features."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from dnnlib import UserError
from torch_utils import pair_sheet
from torch_utils.likeness import FEATURES, PIXELS, Matches
from torch_utils.pair_sheet import Images


class Findings(NamedTuple):
    scores: dict[str, float]
    matches: Matches


def examine(fakes: Sequence[Tensor], reals: Sequence[Tensor]) -> Findings:
    """Each is features and then thumbnails. The reals are n training images and then their mirror images."""
    scores, found = dict[str, float](), list[Matches]()
    for space, samples, images in zip((FEATURES, PIXELS), fakes, reals, strict=True):
        if (spacing := space.spacing(images)) is None:
            raise UserError("memorization needs training images that differ, and these are all one picture")
        found.append(space.match(samples, images, spacing))
        ratio = float(found[-1].distances.quantile(0.5)) * space.copy_ratio
        if space is FEATURES:
            scores.update(distance_ratio=ratio, sample_distance=ratio * spacing, train_distance=spacing)
        else:
            scores.update(pixel_distance_ratio=ratio, covered=found[-1].covered)
    matches = found[0].nearer_of(found[1])
    return Findings({"copy_rate": int(matches.is_copy.sum()) / len(matches.distances)} | scores, matches)


def show(matches: Matches, fakes: Images, reals: Images, picture: Path | None, every_copy: bool) -> list[str]:
    """Draw the closest pairs, and return a line for each. With `every_copy`, for all other copies too."""
    if picture:
        pair_sheet.save_closest_pairs(picture, matches, fakes, reals)
    samples = set(matches.closest_samples(pair_sheet.PAIRS_SHOWN))
    if every_copy:
        samples.update(matches.is_copy.nonzero()[:, 0].tolist())
    in_order = sorted(samples, key=lambda sample: float(matches.distances[sample]))
    return [pair_sheet.describe_pair(matches, sample, fakes, reals) for sample in in_order]
