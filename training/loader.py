"""Training batches on the device, as a pure function of the seed and the number of images shown."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch

from dnnlib.cli import progress_bar
from training.data.parallel import default_threads, parallel_map
from training.dataset import ImageFolderDataset

MAX_RESIDENT_BYTES = 1 << 30
MIN_BATCHES_AHEAD = 3
IMAGES_AHEAD_PER_WORKER = 4


class _PendingBatch(NamedTuple):
    position: int
    indices: np.ndarray
    images: torch.Tensor  # On the host; whole once all tasks are done.
    tasks: list[Future[None]]


class BatchLoader:
    """Reads an endless sequence of shuffled epochs. Each rank takes its own slice of every batch.

    A small set is decoded once and kept on the device. A large one is decoded ahead by `workers` threads.
    Unlike processes, those die with the trainer and are not hit by signals sent to its process group.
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
        self._image_shape = (dataset.num_channels, dataset.resolution, dataset.resolution)
        self._workers = workers or default_threads()
        self._batches_ahead = max(MIN_BATCHES_AHEAD, IMAGES_AHEAD_PER_WORKER * self._workers // self._share)
        self._pool = ThreadPoolExecutor(self._workers, "loader")  # Starts no thread until it has work.
        self._pending: deque[_PendingBatch] = deque()
        small = dataset.num_originals * np.prod(self._image_shape) <= MAX_RESIDENT_BYTES
        self._resident = self._decode_all() if small else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._pending.clear()
        self._resident = None

    def batch(self, position: int) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's uint8 [n, C, H, W] and float32 [n, label_dim], after `position` images on all ranks."""
        if self._resident is None:
            indices, images = self._stream(position)
        else:
            indices = self._indices(position)
            images = self._gather(self._resident, indices)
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
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda":
            tensor = tensor.pin_memory()  # A copy from pageable memory may wait for the device.
        return tensor.to(self._device, non_blocking=True)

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

    def _stream(self, position: int) -> tuple[np.ndarray, torch.Tensor]:
        while self._pending and self._pending[0].position != position:  # The caller has jumped.
            for task in self._pending.popleft().tasks:
                task.cancel()
        while len(self._pending) <= self._batches_ahead:
            self._pending.append(self._start(position + len(self._pending) * self._batch_size))
        batch = self._pending.popleft()
        for task in batch.tasks:
            task.result()
        return batch.indices, batch.images.to(self._device, non_blocking=True)

    def _start(self, position: int) -> _PendingBatch:
        # Allocated here because a CUDA call from a worker would break a graph capture. PyTorch reuses a
        # pinned block only after the copy from it has finished.
        pinned = self._device.type == "cuda"
        images = torch.empty(
            self._share, *self._image_shape, dtype=torch.uint8, device="cpu", pin_memory=pinned
        )
        indices = self._indices(position)
        rows = zip(images.numpy(), indices.tolist(), strict=True)
        return _PendingBatch(position, indices, images, [self._pool.submit(self._fill, *row) for row in rows])

    def _fill(self, row: np.ndarray, index: int) -> None:
        row[:] = self._dataset.image(index)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    # RandomState, because NumPy keeps its stream fixed across releases and a resumed run needs that.
    return np.random.RandomState(np.random.PCG64([seed % 2**64, epoch])).permutation(size)
