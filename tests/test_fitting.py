"""Choosing a pass that fits the GPU's memory."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.synthetic import config_for
from tests.builders import PROJECTED, SMALL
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
