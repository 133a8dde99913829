"""Computes any set of metrics from one pass over the samples and one of each detector."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dnnlib import UserError
from dnnlib.sizes import Resolution, Size
from metrics import memorization
from metrics.density_coverage import density_coverage
from metrics.detectors import THUMBNAILS, Detector, find_detector
from metrics.features import Extractor, Request
from metrics.frechet_distance import fit_gaussian, frechet_distance
from metrics.inception_score import inception_score
from metrics.kernel_distance import kernel_distance, whole_kernel_distance
from metrics.perceptual_path_length import check_path_length, perceptual_path_length
from metrics.precision_recall import precision_recall
from metrics.ranks import on_first_rank
from metrics.registry import BATCH_SIZE, Metric, check_names
from metrics.results import Line, Scores, append_lines, picture_name, result_line, snapshot_name
from metrics.samples import GeneratedImages, ImageSet, ShuffledImages
from torch_utils.pair_sheet import Images, RealImages
from torch_utils.precision import is_fp16_safe, set_precision


class ShapeMismatch(UserError):
    """The reference has another size or channel count than the images to score."""


def prefetch(names: Sequence[str], dinov2: str = "large") -> list[Path]:
    """Download and verify every weights file that the metrics need, and return their paths."""
    detectors = dict.fromkeys(find_detector(metric.detector, dinov2) for metric in check_names(names))
    return list(dict.fromkeys(path for detector in detectors for path in detector.fetch()))


class Evaluator:
    """The constructor makes every check that it can, and calls no collective. All ranks then evaluate."""

    def __init__(
        self,
        names: Sequence[str],
        reference: ImageSet | None,
        device: torch.device,
        *,
        image_shape: Sequence[int],  # [C, H, W] of what will be scored.
        num_gen: int | None = None,
        dinov2: str = "large",
        seed: int = 0,
        repeats: int = 1,
        mirror: bool = False,  # Whether training mirrored its images, for the metrics that follow it.
        G: Any = None,  # A generator like those that will be scored, if any will.
        held_out: ImageSet | None = None,  # Each comparison is also made with these.
        available: int | None = None,  # The size of a folder that will be scored.
        batch_size: int = BATCH_SIZE,
        verbose: bool = True,
    ) -> None:
        self.metrics = check_names(names)
        self.reference, self.device, self.mirror, self.verbose = reference, device, mirror, verbose
        self.image_shape, self.seeds = tuple(image_shape), range(seed, seed + repeats)
        self.detectors = {metric: find_detector(metric.detector, dinov2) for metric in self.metrics}
        self.counts = {
            metric: num_gen or min(metric.num_gen, available or metric.num_gen) for metric in self.metrics
        }
        if num_gen and available and num_gen > available:
            raise UserError(f"--num-gen={num_gen} is more than the {available} generated images")
        self.held_out = held_out
        self._check(None, G)
        self.extractor = Extractor(chain(*map(self._detectors, self.metrics)), device, batch_size, verbose)
        self.pairs: list[str] = []  # The closest that `memorization` last found, with the files' names.

    def evaluate(
        self,
        G: Any,
        *,
        run_dir: str | Path | None = None,
        snapshot: str | Path | None = None,
        labels_from: ImageSet | None = None,
    ) -> list[Line]:
        """Score a generator on `device`. Returns one line for each metric, and records them in `run_dir`.

        `labels_from` is the training set. It gives the labels when the reference has none, and
        `memorization` compares with it, since a generator can only copy what it has seen.
        """
        if run_dir is None:
            return self.score_generator(G, labels_from, snapshot_name(snapshot, None))
        folder = Path(run_dir)
        picture = folder / picture_name(snapshot or "latest")
        lines = self.score_generator(G, labels_from, snapshot_name(snapshot, folder), picture)
        on_first_rank(partial(append_lines, folder, lines))
        return lines

    def score_generator(
        self, G: Any, training_set: ImageSet | None, snapshot: str | None, picture: Path | None = None
    ) -> list[Line]:
        """`picture` is where `memorization` draws its closest pairs."""
        self._check(training_set, G)
        labels = self.label_source(G.c_dim, training_set)
        G = copy.deepcopy(G).eval()
        # Not training's precision: a snapshot must score the same during the run and afterwards.
        set_precision(G, "fp16" if is_fp16_safe(G) and self.device.type == "cuda" else "fp32")
        samples = partial(GeneratedImages, G, labels, device=self.device)
        return self._score(samples, training_set, snapshot, picture)

    def score_images(self, images: ImageSet, picture: Path | None = None) -> list[Line]:
        """Score a set of images in place of a generator. The constructor needs its size as `available`."""
        origin = _identify("generated", images)
        return [line | origin for line in self._score(partial(ShuffledImages, images), None, None, picture)]

    def label_source(self, c_dim: int, training_set: ImageSet | None) -> ImageSet | None:
        if not c_dim:
            return None
        for image_set in (self.reference, training_set):
            if image_set is not None and image_set.label_dim == c_dim:
                return image_set
        raise UserError(f"the generator takes {c_dim} label values; --data must name a set with such labels")

    @torch.no_grad()
    def _score(
        self,
        samples: Callable[[int], Images],  # The images for a seed.
        training_set: ImageSet | None,
        snapshot: str | None,
        picture: Path | None,
    ) -> list[Line]:
        start = time.monotonic()
        real_sets = {metric: self._real_set(metric, training_set) for metric in self.metrics}
        repeats: dict[Metric, list[Scores]] = {metric: [] for metric in self.metrics}
        notes: dict[Metric, Line] = {metric: {} for metric in self.metrics}
        with _full_float32():
            reals = self._real_features(real_sets)
            unseen = self._real_features({metric: self._held_out_set(metric) for metric in self.metrics})
            for seed in self.seeds:
                images = samples(seed)
                requests = self._sample_requests()
                features = self.extractor.extract(images, chain(*requests.values()), "Samples")
                for metric in self.metrics:
                    fakes = [features[request] for request in requests.get(metric, ())]
                    if metric.family == "path_length":
                        scores = self._path_length(metric, images)
                    elif metric.family == "memorization":
                        scores, matches = on_first_rank(partial(self._examine, fakes, reals[metric]))
                        if seed == self.seeds[0]:
                            notes[metric] = {"verdict": matches.verdict()}
                            pair, every_copy = (
                                (images, RealImages(real_sets[metric])),
                                isinstance(images, ShuffledImages),
                            )
                            self.pairs = on_first_rank(
                                partial(memorization.show, matches, *pair, picture, every_copy)
                            )
                    else:
                        scores = self._compare(metric, fakes[0], reals.get(metric, [None])[0], seed)
                        if metric in unseen:
                            again = self._compare(metric, fakes[0], unseen[metric][0], seed)
                            scores |= {f"holdout_{key}": value for key, value in again.items()}
                    repeats[metric].append({f"{metric.name}_{k}".rstrip("_"): v for k, v in scores.items()})
        seconds = time.monotonic() - start
        # Made on one rank, so that even the times agree.
        return on_first_rank(
            lambda: [
                result_line(metric.name, each, seconds, snapshot, self._protocol(metric, real_sets[metric]))
                | notes[metric]
                for metric, each in repeats.items()
            ]
        )

    @property
    def _size(self) -> Size:
        return Size(width=self.image_shape[2], height=self.image_shape[1])

    def _check(self, training_set: ImageSet | None, G: Any) -> None:
        channels, resolution = self.image_shape[0], self._size.resolution
        for metric in self.metrics:
            if metric.family == "path_length":
                check_path_length(metric, min(self._size), G)
            reals = self._real_set(metric, training_set)
            if reals is None and metric.needs_reference:
                raise UserError(f"{metric.name} needs a reference set; name one with --data")
            metric.check_counts(self.counts[metric], 0 if reals is None else reals.num_originals)
            if held_out := self._held_out_set(metric):
                metric.check_counts(self.counts[metric], held_out.num_originals, "held-out")
            if reals is not None and (reals.num_channels, reals.resolution) != (channels, resolution):
                raise ShapeMismatch(
                    f"the reference {reals.name} is {_describe(reals.num_channels, reals.resolution)}, "
                    f"but the generated images are {_describe(channels, resolution)}"
                )

    def _real_set(self, metric: Metric, training_set: ImageSet | None) -> ImageSet | None:
        if metric.family == "memorization" and training_set is not None:
            return training_set
        return self.reference if metric.needs_reference else None

    def _held_out_set(self, metric: Metric) -> ImageSet | None:
        return self.held_out if metric.needs_reference and metric.family != "memorization" else None

    def _real_count(self, metric: Metric, reals: ImageSet) -> int:
        mirrored = metric.family == "memorization" or (metric.follows_mirror and self.mirror)
        count = reals.num_originals * (2 if mirrored else 1)
        return min(count, metric.max_real or count)

    def _detectors(self, metric: Metric) -> list[Detector]:
        return (
            [self.detectors[metric], THUMBNAILS]
            if metric.family == "memorization"
            else [self.detectors[metric]]
        )

    def _real_features(self, real_sets: Mapping[Metric, ImageSet | None]) -> dict[Metric, list[Any]]:
        """A tensor for each of a metric's detectors, from one pass for each distinct set."""
        passes: dict[str, tuple[ImageSet, dict[Metric, list[Request]]]] = {}
        for metric, reals in real_sets.items():
            if reals is not None:
                _, requests = passes.setdefault(reals.content_hash, (reals, {}))
                count, fit_only = self._real_count(metric, reals), metric.family == "frechet"
                requests[metric] = [
                    Request(each, count, fit_only=fit_only) for each in self._detectors(metric)
                ]
        features = {}
        for reals, requests in passes.values():
            extracted = self.extractor.extract_reals(reals, chain(*requests.values()))
            features.update({metric: [extracted[each] for each in own] for metric, own in requests.items()})
        return features

    def _sample_requests(self) -> dict[Metric, list[Request]]:
        return {
            metric: [
                Request(detector, count, "logits" if metric.family == "inception_score" else "features")
                for detector in self._detectors(metric)
            ]
            for metric, count in self.counts.items()
            if metric.family != "path_length"
        }

    def _compare(self, metric: Metric, fakes: Tensor, reals: Tensor | None, seed: int) -> Scores:
        """The scores, by the suffix of their names."""
        if reals is None:
            return on_first_rank(partial(inception_score, fakes))
        if metric.family == "frechet":
            return {"": on_first_rank(lambda: frechet_distance(fit_gaussian(fakes), reals))}
        if metric.family == "kernel":
            return {"": on_first_rank(partial(kernel_distance, fakes, reals, seed, self.device))}
        if metric.family == "whole_kernel":
            return {"": on_first_rank(partial(whole_kernel_distance, fakes, reals, self.device))}
        if metric.family == "density_coverage":
            return density_coverage(fakes.to(self.device), reals.to(self.device), self.verbose)
        return precision_recall(fakes.to(self.device), reals.to(self.device), self.verbose)

    def _examine(self, fakes: list[Tensor], reals: list[Tensor]) -> memorization.Findings:
        return memorization.examine(*([rows.to(self.device) for rows in each] for each in (fakes, reals)))

    def _path_length(self, metric: Metric, images: Images) -> Scores:
        assert isinstance(images, GeneratedImages) and metric.path  # A folder has no mapping.
        with self.extractor.on_device([self.detectors[metric]]) as networks:
            (lpips,) = networks.values()
            return {"": perceptual_path_length(images, lpips, metric.path, self.counts[metric], self.verbose)}

    def _protocol(self, metric: Metric, reals: ImageSet | None) -> dict[str, Any]:
        """All that must be equal for two scores to be comparable."""
        detector = self.detectors[metric]
        return {
            "detector": detector.name,
            "detector_sha256": detector.checksum,
            "resize": detector.resize,
            "resolution": self._size.resolution,
            "num_gen": self.counts[metric],
            "num_real": 0 if reals is None else self._real_count(metric, reals),
            **({} if reals is None else _identify("reference", reals)),
            **({"num_holdout": len(held_out)} if (held_out := self._held_out_set(metric)) else {}),
            "seed": self.seeds[0],
            "repeats": len(self.seeds),
        }


def _identify(role: str, images: ImageSet) -> dict[str, Any]:
    resized = images.native_resolution != images.resolution
    return {role: images.name, f"{role}_hash": images.content_hash, f"{role}_resized": resized}


def _describe(channels: int, resolution: Resolution) -> str:
    return f"{Size.of(resolution)} with {channels} channel{'s' * (channels != 1)}"


@contextmanager
def _full_float32() -> Iterator[None]:
    """TensorFloat-32 keeps 10 bits, which would shift features and drown a path length's step of 10⁻⁴."""
    backends = torch.backends
    before = backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32
    backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = False
    try:
        yield
    finally:
        backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32 = before
