"""Training batches on the device, as a pure function of the seed and the number of images shown."""

from collections import deque
from functools import lru_cache
from typing import Self

import numpy as np
import torch

from dnnlib.console import progress_bar
from training.data.parallel import default_threads, parallel_map
from training.data.prefetch import Prefetcher, prefetcher
from training.dataset import ImageFolderDataset

MAX_RESIDENT_BYTES = 1 << 30
DEFAULT_WORKERS = 4
MIN_BATCHES_AHEAD = 3
IMAGES_AHEAD_PER_WORKER = 4


class BatchLoader:
    """Reads an endless sequence of shuffled epochs. Each rank takes its own slice of every batch.

    A small set is decoded once and kept on the device. A large one is decoded ahead by `workers` processes.
    """

    def __init__(
        self,
        dataset: ImageFolderDataset,
        batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        device: torch.device | str = "cpu",
        workers: int | None = None,
    ) -> None:
        if batch_size % world_size:
            raise ValueError(f"a batch of {batch_size} cannot be split among {world_size} ranks")
        self._dataset = dataset
        self._batch_size = batch_size
        self._share = batch_size // world_size
        self._offset = rank * self._share
        self._seed = seed
        self._device = torch.device(device)
        self._image_shape = (dataset.num_channels, *dataset.size.shape)
        self._images: torch.Tensor | Prefetcher
        self.batches_ahead = 0
        if dataset.num_originals * np.prod(self._image_shape) <= MAX_RESIDENT_BYTES:
            self._images = self._decode_all()
        else:
            workers = workers or min(DEFAULT_WORKERS, default_threads())
            self.batches_ahead = max(MIN_BATCHES_AHEAD, IMAGES_AHEAD_PER_WORKER * workers // self._share)
            self._queued: deque[int] = deque()  # The positions of the batches being decoded.
            self._images = prefetcher(dataset, self._share, self.batches_ahead, workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not isinstance(self._images, torch.Tensor):
            self._images.close()

    def batch(self, position: int) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's uint8 [n, C, H, W] and float32 [n, label_dim], after `position` images on all ranks."""
        indices = self._indices(position)
        if not isinstance(self._images, torch.Tensor):
            images = self._stream(self._images, position)
        else:
            images = self._gather(self._images, indices)
        return images, self._to_device(self._dataset.labels(indices))

    def _indices(self, position: int) -> np.ndarray:
        size = len(self._dataset)
        first_epoch, start = divmod(position + self._offset, size)
        stop = start + self._share
        parts = [
            _epoch_order(self._seed, first_epoch + epoch, size)[max(start - passed, 0) : stop - passed]
            for epoch, passed in enumerate(range(0, stop, size))
        ]
        return np.concatenate(parts)

    def _to_device(self, array: np.ndarray) -> torch.Tensor:
        """A copy, so the array may be overwritten at once."""
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda":
            # A copy from pageable memory may wait for the device. PyTorch keeps the pinned block until done.
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device, copy=True)

    def _decode_all(self) -> torch.Tensor:
        count = self._dataset.num_originals
        images = np.empty((count, *self._image_shape), np.uint8)
        with progress_bar("Loading images", count, show=self._offset == 0) as bar:
            for index, image in enumerate(parallel_map(self._dataset.image, range(count))):
                images[index] = image
                bar.update()
        return torch.from_numpy(images).to(self._device)

    def _gather(self, originals: torch.Tensor, indices: np.ndarray) -> torch.Tensor:
        mirrored, rows = np.divmod(indices, len(originals))
        images = originals.index_select(0, self._to_device(rows))
        if not self._dataset.xflip:
            return images
        return torch.where(self._to_device(mirrored.astype(bool)).view(-1, 1, 1, 1), images.flip(3), images)

    def _stream(self, queue: Prefetcher, position: int) -> torch.Tensor:
        while self._queued and self._queued[0] != position:  # The caller has jumped.
            self._queued.popleft()
            queue.get()
        self._top_up(queue, position)
        self._queued.popleft()
        images = self._to_device(queue.get())
        self._top_up(queue, position + self._batch_size)
        return images

    def _top_up(self, queue: Prefetcher, first_position: int) -> None:
        while len(self._queued) < self.batches_ahead:
            self._queued.append(first_position + len(self._queued) * self._batch_size)
            queue.put(self._indices(self._queued[-1]))


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    # RandomState, because NumPy keeps its stream fixed across releases and a resumed run needs that.
    return np.random.RandomState(np.random.PCG64([seed % 2**64, epoch])).permutation(size)
