import gc
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import psutil
import pytest
import torch

from dnnlib import UserError
from tests.dataset_samples import numbered, write
from tests.helpers import ROOT
from training import loader
from training.dataset import ImageFolderDataset
from training.loader import BatchLoader


@pytest.fixture
def dataset(tmp_path):
    """Seven images and their mirror images, each image a class of its own."""
    labels = {"labels": [[name, number] for number, name in enumerate(numbered(7))]}
    return ImageFolderDataset(
        write(tmp_path, numbered(7) | {"dataset.json": labels}), use_labels=True, xflip=True
    )


@pytest.fixture(params=["resident", "streamed"])
def either_way(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(loader, "MAX_RESIDENT_BYTES", 0)
        monkeypatch.setattr(loader, "DEFAULT_WORKERS", 1)


def children():
    return set(psutil.Process().children())


def served(dataset, positions, batch_size=4, **options):
    """The indices of the images served, found from their pixels. Checks each one's label."""
    index_of = {image.tobytes(): index for index, image in enumerate(dataset.images(range(len(dataset))))}
    indices = []
    with BatchLoader(dataset, batch_size, **options) as batches:
        for position in positions:
            images, labels = batches.batch(position)
            assert (images.dtype, labels.dtype) == (torch.uint8, torch.float32)
            batch = [index_of[image.cpu().numpy().tobytes()] for image in images]
            assert labels.argmax(1).tolist() == [index % 7 for index in batch]
            indices += batch
            images.zero_()  # The caller owns what it gets.
    return indices


def test_each_epoch_is_a_new_permutation(dataset):
    epochs = np.reshape(served(dataset, range(0, 56, 4)), (4, 14))
    assert (np.sort(epochs) == np.arange(14)).all()
    assert len(np.unique(epochs, axis=0)) == 4
    assert served(dataset, [0, 4], seed=1) != epochs[0, :8].tolist()


def test_a_batch_depends_only_on_the_seed_and_the_position(dataset):
    sequence = served(dataset, [0], batch_size=300)
    random = np.random.default_rng(0)
    for _ in range(8):
        world_size, share = map(int, random.integers(1, [5, 18]))
        size = world_size * share
        start, jump = random.integers(150, size=2).tolist()
        positions = [start, start + size, jump, jump, start]
        shares = [served(dataset, positions, size, rank=r, world_size=world_size) for r in range(world_size)]
        together = np.reshape(shares, (world_size, len(positions), share)).swapaxes(0, 1).reshape(-1, size)
        assert together.tolist() == [sequence[position : position + size] for position in positions]


def test_streamed_batches_equal_resident_ones_across_jumps(dataset, monkeypatch):
    positions = [*range(0, 600, 10), 30, 30, 55, 10**15, 10**15 + 10]
    options = {"batch_size": 10, "rank": 1, "world_size": 2, "seed": 3}
    resident = served(dataset, positions, **options)
    monkeypatch.setattr(loader, "MAX_RESIDENT_BYTES", 0)
    assert served(dataset, positions, workers=2, **options) == resident
    monkeypatch.setattr("training.data.prefetch.CAN_PASS_DESCRIPTORS", False)  # As on Windows.
    assert served(dataset, positions, workers=2, **options) == resident


def test_a_small_set_is_read_once(dataset):
    with BatchLoader(dataset, 4) as batches:
        expected = batches.batch(40)[0]
        for path in dataset.path.glob("*.png"):
            path.unlink()
        assert torch.equal(batches.batch(40)[0], expected)


def test_streamed_batches_are_decoded_ahead_and_a_dead_worker_is_reported(dataset, monkeypatch):
    monkeypatch.setattr(loader, "MAX_RESIDENT_BYTES", 0)
    others = children()
    with BatchLoader(dataset, 4, workers=1) as batches:
        first = batches.batch(0)[0]
        kept = first.clone()
        time.sleep(0.5)
        (worker,) = children() - others
        worker.suspend()
        # Ends the wait, with an error, if these batches were not ready.
        killer = threading.Timer(5, worker.kill)
        killer.start()
        batches.batch(4), batches.batch(8), batches.batch(12)
        killer.cancel()
        assert torch.equal(first, kept)  # Although its slot has been filled again.
        worker.kill()
        with pytest.raises(UserError, match="has died"):
            batches.batch(16)


def test_a_file_that_vanishes_is_named(dataset, either_way):
    (dataset.path / "003.png").unlink()
    with pytest.raises(UserError, match=r"003\.png"), BatchLoader(dataset, 14) as batches:
        batches.batch(0)


def test_no_trace_is_left_in_random_state_or_processes(dataset, either_way):
    def state():
        return torch.get_rng_state().tolist(), str(np.random.get_state()), children()

    before = state()
    served(dataset, range(0, 40, 4), seed=5)
    assert state() == before


def test_memory_is_flat(dataset, either_way):
    used = []
    tracemalloc.start()
    try:
        with BatchLoader(dataset, 2, workers=1) as batches:
            for step in range(401):
                batches.batch(2 * step)
                if step in (100, 400):
                    gc.collect()
                    used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 50_000


def test_nothing_is_read_back_from_the_device(dataset, either_way):
    with BatchLoader(dataset, 4, device="meta") as batches:
        images, labels = batches.batch(12)
    assert (images.is_meta, images.shape, labels.is_meta, labels.shape) == (True, (4, 3, 8, 8), True, (4, 7))


@pytest.mark.gpu
def test_cuda_batches_equal_cpu_batches_and_never_synchronise(dataset, either_way):
    assert served(dataset, range(0, 200, 4), device="cuda") == served(dataset, range(0, 200, 4))
    with BatchLoader(dataset, 4, device="cuda") as batches:
        torch.cuda.set_sync_debug_mode("error")
        try:
            batches.batch(0)
        finally:
            torch.cuda.set_sync_debug_mode("default")


TRAINER = """
import itertools, signal, sys
from training import loader
from training.dataset import ImageFolderDataset

loader.MAX_RESIDENT_BYTES = 0
received = []
for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
    signal.signal(number, lambda number, frame: received.append(number))
with loader.BatchLoader(ImageFolderDataset(sys.argv[1]), 4, workers=2) as batches:
    for step in itertools.count():
        batches.batch(4 * step)
        if step == 0 or received:
            for ahead in range(1, 20):
                batches.batch(4 * (step + ahead))
            print(received.pop() if received else 0, flush=True)
"""


def test_streaming_survives_signals_and_kill_9_leaves_no_process(dataset):
    arguments = [sys.executable, "-c", TRAINER, dataset.path]
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True) as trainer:
        try:
            assert int(trainer.stdout.readline()) == 0
            workers = psutil.Process(trainer.pid).children(recursive=True)
            assert len(workers) == 2
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
                for worker in workers:  # As a scheduler does.
                    worker.send_signal(number)
                os.killpg(trainer.pid, number)
                assert int(trainer.stdout.readline()) == number
        finally:
            trainer.kill()
        # The workers hold the other end of this pipe too, so it closes only when they have gone.
        assert trainer.communicate(timeout=30)[0] == b""
