"""One pass over a source of images that feeds every detector, and the cache of real features."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from dnnlib import UserError, cache_dir
from metrics.detectors import Detector, as_rgb
from metrics.frechet_distance import GaussianFit
from metrics.ranks import in_blocks, on_every_rank, on_first_rank
from metrics.samples import ImageSet
from torch_utils import persistence
from torch_utils.pair_sheet import Images, RealImages

CACHE_KIND = "Frugan feature cache"
CACHE_VERSION = 2  # Raise it whenever a detector's output, or the decoding of images, changes.


@dataclass(frozen=True)
class Request:
    """One output of a detector, for the first `count` images of a source."""

    detector: Detector
    count: int
    output: str = "features"
    fit_only: bool = False  # Keep only the Gaussian fit, whose size does not grow with `count`.


class Rows:
    """Collects `count` rows in one allocation."""

    def __init__(self, count: int) -> None:
        self.count, self.filled, self.rows = count, 0, torch.empty(0)

    def add(self, rows: Tensor) -> None:
        if not self.filled:
            self.rows = rows.new_empty(self.count, rows.shape[1])
        self.rows[self.filled : self.filled + len(rows)] = rows
        self.filled += len(rows)

    def result(self) -> Tensor:
        return self.rows


class Extractor:
    """Holds the detectors on the CPU, and lends them to the device for one pass at a time."""

    def __init__(
        self, detectors: Iterable[Detector], device: torch.device, batch_size: int, verbose: bool
    ) -> None:
        self.networks = {detector: detector.load() for detector in dict.fromkeys(detectors)}
        self.device, self.batch_size, self.verbose = device, batch_size, verbose
        self._reals: dict[Path, Tensor] = {}

    @contextmanager
    def on_device(self, detectors: Iterable[Detector]) -> Iterator[dict[Detector, nn.Module]]:
        networks = {detector: self.networks[detector] for detector in detectors}

        def move(device: torch.device) -> None:
            for network in networks.values():
                network.to(device)

        try:
            on_every_rank(partial(move, self.device))
            yield networks
        finally:
            move(torch.device("cpu"))

    def extract(self, images: Images, requests: Iterable[Request], description: str) -> dict[Request, Tensor]:
        """The features for each request, on the CPU of every rank."""
        collectors: dict[Request, Rows | GaussianFit] = {
            request: GaussianFit() if request.fit_only else Rows(request.count) for request in requests
        }
        if not collectors:
            return {}
        count = max(request.count for request in collectors)
        with self.on_device(request.detector for request in collectors) as networks:
            detect = partial(self._detect, images, networks, list(collectors))
            for batch in in_blocks(detect, count, self.batch_size, description, self.verbose):
                for collector, rows in zip(collectors.values(), batch, strict=True):
                    if rows is not None:
                        collector.add(rows)
        return {request: collector.result() for request, collector in collectors.items()}

    def extract_reals(self, image_set: ImageSet, requests: Iterable[Request]) -> dict[Request, Tensor]:
        """As `extract`, from the cache where it can be. Only rank 0 needs to see the cache's folder."""
        paths = {request: _cache_path(image_set, request) for request in requests}
        for path in paths.values():
            if path not in self._reals and (cached := on_first_rank(partial(_read_cache, path))) is not None:
                self._reals[path] = cached
        missing = [request for request, path in paths.items() if path not in self._reals]
        for request, features in self.extract(RealImages(image_set), missing, "Real features").items():
            self._reals[paths[request]] = features
            on_first_rank(partial(_write_cache, paths[request], features))
        return {request: self._reals[path] for request, path in paths.items()}

    def _detect(
        self, images: Images, networks: Mapping[Detector, nn.Module], requests: list[Request], indices: range
    ) -> list[Tensor | None]:
        """Each request's part of one batch, or None where it already has all that it asked for."""
        batch = as_rgb(images(indices).to(self.device))
        wanted = [request for request in requests if request.count > indices.start]
        outputs = {}
        for detector in dict.fromkeys(request.detector for request in wanted):
            count = max(request.count for request in wanted if request.detector == detector)
            outputs[detector] = networks[detector](batch[: count - indices.start])
        # A copy, since a view such as a class token would carry its whole storage to the other ranks.
        return [
            outputs[request.detector][request.output][: request.count - indices.start].to("cpu", copy=True)
            if request in wanted
            else None
            for request in requests
        ]


def _cache_path(image_set: ImageSet, request: Request) -> Path:
    detector = request.detector
    images = (image_set.content_hash, len(image_set), image_set.resolution, image_set.num_channels)
    method = (CACHE_VERSION, detector.checksum, detector.resize, request.output, request.fit_only)
    digest = hashlib.sha256(repr((images, request.count, method)).encode()).hexdigest()
    return cache_dir("features", f"{detector.name}-{digest[:32]}.safetensors")


def _read_cache(path: Path) -> Tensor | None:
    try:
        return persistence.load(path, CACHE_KIND, CACHE_VERSION)[0]["features"]
    except (OSError, UserError):
        return None  # Absent or damaged: compute it again.


def _write_cache(path: Path, features: Tensor) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        persistence.save(path, CACHE_KIND, CACHE_VERSION, {"features": features}, {})
    except (OSError, UserError) as error:  # A cluster's shared cache may be read-only.
        print(f"The real features are not cached: {error}", file=sys.stderr)
