"""Choosing a pass that fits the GPU's memory."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.synthetic import config_for
from tests.builders import PROJECTED, SMALL
from training.data import demo
from training.dataset import ImageFolderDataset
from training.run.sample_grid import SampleGrid
from training.settings import passes
from training.step.fitting import largest_fitting

SIZES = [1, 2, 4, 8, 16, 32]


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 50), st.integers(1, 20), st.integers(0, 800))
def test_the_largest_pass_is_found_and_none_tried_far_beyond_the_room(fixed, each, room):
    tried = []

    def need(size):
        tried.append(size)
        return fixed + each * size

    assert largest_fitting(SIZES, need, room) == max(
        (s for s in SIZES if fixed + each * s <= room), default=None
    )
    assert all(fixed + each * size <= room for size in tried[2:])


@pytest.mark.parametrize(
    ("flags", "alike"),
    [
        ({}, [4, 8, 16]),  # The deviation group is 4.
        ({"reject": "qaddrs"}, [16]),
        (PROJECTED, [16]),
    ],
)
def test_a_pass_is_made_smaller_unasked_only_if_it_trains_the_same(flags, alike):
    config = config_for(**SMALL | flags | {"batch": 16})
    assert [size for size in passes.possible(config) if passes.trains_alike(config, size)] == alike


def test_samples_are_drawn_fewer_at_a_time_when_memory_is_short(tmp_path):
    grid = SampleGrid(ImageFolderDataset(demo.pictures()), z_dim=3, seed=0)

    def G(z, c, noise_mode, room=3):
        if len(z) > room:
            raise torch.OutOfMemoryError
        return z[:, :, None, None].expand(-1, -1, 4, 4)

    short = grid.save_fakes(tmp_path / "short.png", G, 16, torch.device("cpu"))
    roomy = grid.save_fakes(tmp_path / "roomy.png", partial(G, room=16), 16, torch.device("cpu"))
    assert torch.equal(short.pixels, roomy.pixels)
