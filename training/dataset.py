"""A folder or zip of images, as people have it, served at one size."""

import copy
import hashlib
import statistics
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from dnnlib import UserError
from dnnlib.sizes import MAX_SIDE, SMALL_SQUARES, Resolution, Size
from training.data import depth, survey
from training.data.faults import explain, refuse_if_many, skipped_lines
from training.data.files import printable, some_of
from training.data.images import DEEP, MODE_OF_CHANNELS, decode, describe_conversions, open_image
from training.data.labels import LABEL_FILE, Labels, NoLabels, read_labels
from training.data.own_output import open_images
from training.data.parallel import parallel_map
from training.data.transforms import center_crop, largest_part

MAX_DEFAULT_RESOLUTION = 1024
# A start reads each image several times, and a phone's photo takes a third of a second to decode.
REMEMBERED_FROM_PIXELS, REMEMBERED_BYTES = 2**20, 2**28

Indices = Sequence[int] | np.ndarray


class ImageFolderDataset:
    """Images in the order of their names, followed by their mirror images if `xflip` is set.

    `verify=True` decodes every image first and leaves out those that fail. `verify=False` reads a sample
    of headers, which is enough for a dry run. `value_range` gives black and white for images of more than
    8 bits, and by default follows their values. `keep_samples` and `unfiltered` are those of `open_images`.
    `held_out` are places among the readable images, which are left out before `max_size` chooses.
    """

    def __init__(
        self,
        path: str | Path,
        resolution: Resolution | None = None,
        use_labels: bool = False,
        max_size: int | None = None,
        xflip: bool = False,
        random_seed: int = 0,
        num_channels: int | None = None,
        verify: bool = True,
        value_range: depth.ValueRange | None = None,
        keep_samples: bool = False,
        unfiltered: bool = False,
        held_out: Sequence[int] | None = None,
    ) -> None:
        if resolution is not None:
            Size.of(resolution).require_allowed(f"--resolution={resolution}")
        if num_channels is not None and num_channels not in MODE_OF_CHANNELS:
            raise UserError(f"images can have 1 or 3 channels, not {num_channels}")
        self._files = open_images(path, keep_samples, unfiltered)
        self.path = self._files.path
        self.name = printable(self.path.resolve().name if self.path.is_dir() else self.path.stem)
        self.xflip, self._remembered = xflip, dict[tuple[str, Size], np.ndarray]()
        self.left_out_any = bool(self._files.own_output or self._files.repeats)

        self._facts, self._faults = (survey.inspect if verify else survey.glance)(self._files)
        refuse_if_many(self._faults, len(self._facts) + len(self._faults), self.path)
        self._names = [name for name in self._files.image_names if name not in self._faults]
        self._held_out = np.intersect1d(np.array(held_out or (), np.int64), np.arange(len(self._names)))
        rest = np.setdiff1d(np.arange(len(self._names)), self._held_out)
        self._chosen = rest[_choose_subset(len(rest), max_size, random_seed)]

        # Shape and classes come from the whole set, so that a subset trains the same networks.
        sizes = {facts.size for facts in self._facts.values()}
        self.native_resolution = sizes.pop().resolution if len(sizes) == 1 else None
        self.size = Size.of(resolution or self._supported_side())
        self.num_channels = num_channels or (1 if all(facts.grey for facts in self._facts.values()) else 3)
        self.has_deep_images = any(DEEP in facts.conversions for facts in self._facts.values())
        levels = [facts.levels for facts in self._facts.values() if facts.levels]
        self.value_range = (self.has_deep_images and value_range) or depth.range_of_set(levels)
        self._range_is_known = bool(self.has_deep_images and (value_range or levels))
        self._labels: Labels | None = read_labels(self._files, self._names) if use_labels else None
        self.label_dim = self._labels.dim if self._labels else 0
        self.class_names = self._labels.class_names if self._labels else []

    @property
    def resolution(self) -> Resolution:
        return self.size.resolution

    @property
    def typical_aspect(self) -> float:
        """Width over height. Cropping to the median loses least."""
        return statistics.median(facts.width / facts.height for facts in self._facts.values())

    @property
    def num_originals(self) -> int:
        """Image `num_originals + i` is the mirror image of image `i`."""
        return len(self._chosen)

    def __len__(self) -> int:
        return self.num_originals * (2 if self.xflip else 1)

    def whole(self) -> "ImageFolderDataset":
        """Without `max_size` and `xflip`, and without checking every image again."""
        return self._only(np.arange(len(self._names)))

    def unresized(self) -> "ImageFolderDataset | None":
        """At the images' own size, if they have one that is allowed."""
        if self.native_resolution is None or not (size := Size.of(self.native_resolution)).is_allowed:
            return None
        same = copy.copy(self)
        same.size = size
        vars(same).pop("content_hash", None)
        return same

    def held_out(self) -> "ImageFolderDataset | None":
        return self._only(self._held_out) if len(self._held_out) else None

    def _only(self, positions: np.ndarray) -> "ImageFolderDataset":
        part = copy.copy(self)
        part.xflip, part._chosen, part._held_out = False, positions, positions[:0]
        for cached in ("content_hash", "classes_in_use"):
            vars(part).pop(cached, None)
        return part

    def image(self, index: int) -> np.ndarray:
        """uint8 [C, H, W], as a read-only view. Safe to call from several threads."""
        name = self._names[self._positions([index])[0]]
        if (pixels := self._remembered.get((name, self.size))) is None:
            try:
                image = decode(open_image(self._files.read(name)), self.num_channels, self.value_range)
            except Exception as error:  # Decoders raise errors of every type on damaged files.
                raise UserError(f"cannot read {printable(name)} in {self.path}: {explain(error)}") from error
            pixels = np.atleast_3d(np.asarray(center_crop(image, self.size)))
            has_room = (len(self._remembered) + 1) * pixels.nbytes <= REMEMBERED_BYTES
            if has_room and image.width * image.height >= REMEMBERED_FROM_PIXELS:
                self._remembered[name, self.size] = pixels
        return (pixels[:, ::-1] if index >= self.num_originals else pixels).transpose(2, 0, 1)

    def images(self, indices: Indices) -> np.ndarray:
        """uint8 [n, C, H, W]."""
        batch = np.empty((len(indices), self.num_channels, *self.size.shape), np.uint8)
        for row, image in enumerate(parallel_map(self.image, map(int, indices))):
            batch[row] = image
        return batch

    def file_name(self, index: int) -> str:
        return printable(self._names[self._positions([index])[0]])

    def labels(self, indices: Indices) -> np.ndarray:
        """float32 [n, label_dim]; classes are one-hot."""
        positions = self._positions(indices)
        if self._labels is None:
            return np.zeros((len(positions), 0), np.float32)
        values = self._labels.values[positions]
        return (values if values.ndim == 2 else values[:, None] == np.arange(self.label_dim)).astype(
            np.float32
        )

    @cached_property
    def classes_in_use(self) -> list[int] | None:
        """Those that some image has. None if the labels are vectors, and not one-hot ones."""
        if self._labels is None:
            return []
        values = self._labels.values[self._chosen]
        if values.ndim == 2:
            if not (np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()):
                return None
            values = values.argmax(1)
        return np.unique(values).tolist()

    def checksums(self) -> dict[str, int]:
        """Of every readable file by its name, whether or not `max_size` chose it."""
        return {name: self._checksum(name) for name in self._names}

    @cached_property
    def content_hash(self) -> str:
        """Equal for sets that serve the same files in the same way, wherever they lie, zipped or not."""
        layout = (*dict.fromkeys(self.size), self.num_channels, self.label_dim, self.num_originals, len(self))
        digest = hashlib.sha256(np.array(layout, "<i8").tobytes())
        checksums = [self._checksum(self._names[position]) for position in self._chosen]
        digest.update(np.array(checksums, "<u4").tobytes())
        if self._labels:
            digest.update(self._labels.values[self._chosen].astype("<f4").tobytes())
        if not isinstance(self.value_range, str):
            digest.update(np.array(self.value_range, "<f8").tobytes())
        return digest.hexdigest()[:32]

    def describe(self) -> list[str]:
        """Lines for the start of the log."""
        found = len(self._files.image_names)
        lines = [f"Found {found:,} image{'s' * (found != 1)} in {printable(str(self.path))}"]
        if (examined := len(self._facts) + len(self._faults)) < found:
            lines[0] += f" (the headers of {examined} were read)"
        lines += describe_conversions(self._count_conversions())
        if self._range_is_known:
            lines.append(depth.describe_range(self.value_range))
        lines += skipped_lines(self._faults) + self._files.describe_left_out()
        if others := [name for name in self._files.other_names if not name.endswith(LABEL_FILE)]:
            lines.append(f"Ignored, as not images: {some_of(others)}")
        lines += self._describe_labels()
        shape = f"{self.size} {'grey' if self.num_channels == 1 else 'RGB'}"
        mirrored = f", {len(self):,} with mirroring" if self.xflip else ""
        held = f"; {len(self._held_out):,} others are held out" if len(self._held_out) else ""
        return [*lines, f"Using {self.num_originals:,} of them at {shape}{mirrored}{held}"]

    def _positions(self, indices: Indices) -> np.ndarray:
        """Where the images are among the readable ones."""
        indices = np.asarray(indices, np.int64)
        if ((indices < 0) | (indices >= len(self))).any():
            raise IndexError(f"an index is outside the {len(self)} images of {self.name}")
        return self._chosen[indices % self.num_originals]

    def _checksum(self, name: str) -> int:
        known = self._facts[name].checksum if name in self._facts else None
        return self._files.checksum(name) if known is None else known

    def _supported_side(self) -> int:
        """The largest power of two at which at least half of the images need no enlarging."""
        side = statistics.median_high(facts.size.level for facts in self._facts.values())
        largest = MAX_SIDE if side == self.native_resolution else MAX_DEFAULT_RESOLUTION
        return max(min(SMALL_SQUARES), min(side, largest))

    def _count_conversions(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        shape = "a square" if self.size.width == self.size.height else f"the shape of {self.size}"
        for facts in self._facts.values():
            part = largest_part(facts.size, self.size)
            counts[f"cropped to {shape}"] += part != facts.size
            counts["shrunk (Lanczos)"] += part.width > self.size.width
            counts["enlarged (Lanczos)"] += part.width < self.size.width
            counts["from grey to RGB"] += facts.grey and self.num_channels == 3
            counts["from colour to grey"] += not facts.grey and self.num_channels == 1
            for conversion in facts.conversions:
                counts[conversion] += 1
        return +counts  # Without the zeros.

    def _describe_labels(self) -> list[str]:
        if self._labels:
            return [f"Labels: {self._labels}"]
        try:
            return [f"Labels exist, use --cond=1 to train on them: {read_labels(self._files, self._names)}"]
        except NoLabels:
            return []
        except UserError as error:
            return [f"Labels are not in use, and --cond=1 would fail: {error}"]


def _choose_subset(available: int, size: int | None, seed: int) -> np.ndarray:
    """The images that NVIDIA's `--subset` picks with this seed, which published few-shot scores used."""
    if size is None:
        return np.arange(available)
    if not 1 <= size <= available:
        raise UserError(f"--subset={size} must be from 1 to {available}, the number of images to train on")
    return np.sort(np.random.RandomState(seed % 2**32).permutation(available)[:size])
