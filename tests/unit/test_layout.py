"""The arithmetic of views, against NumPy's own."""

import numpy as np
import pytest

from deg.runtime.tensors import layout_of


def random_key(rng, shape):
    def item(extent):
        if extent and rng.random() < 0.2:
            return int(rng.integers(-extent, extent))
        start, stop = (None if rng.random() < 0.5 else int(rng.integers(-extent - 1, extent + 2)) for _ in range(2))
        return slice(start, stop, int(rng.choice([1, 1, 1, 2, 3, -1, -2])))

    items = [item(extent) for extent in shape[: rng.integers(len(shape) + 1)]]
    if rng.random() < 0.3:
        items.insert(rng.integers(len(items) + 1), None)
    return (*items, ...)


def random_view(rng, whole):
    view = whole.transpose(rng.permutation(whole.ndim)) if rng.random() < 0.3 else whole
    return view[random_key(rng, view.shape)]


@pytest.fixture
def whole():
    return np.zeros((4, 6, 2, 8), np.float16)


def test_indexing_matches_numpy(whole):
    rng = np.random.default_rng(0)
    for _ in range(500):
        key = random_key(rng, whole.shape)
        got, want = layout_of(whole).indexed(key), layout_of(whole[key])
        assert got.same_as(want) if want.elements else got.shape == want.shape, key


def test_a_reshape_is_a_view_exactly_when_numpy_finds_one(whole):
    rng, outcomes = np.random.default_rng(1), set()
    for _ in range(500):
        view = random_view(rng, whole)
        if view.size:
            first = int(rng.choice([n for n in range(1, view.size + 1) if view.size % n == 0]))
            shape = (first, 1, view.size // first)
            got, want = layout_of(view).reshaped(shape), view.reshape(shape)
            assert got.same_as(layout_of(want)) if np.shares_memory(want, whole) else got is None
            outcomes.add(got is None)
    assert outcomes == {True, False}


def test_overlap_is_exact(whole):
    rng, outcomes = np.random.default_rng(2), set()
    for _ in range(500):
        first, second = random_view(rng, whole), random_view(rng, whole)
        whole[...] = 0
        first[...] = 1
        assert layout_of(first).overlaps(layout_of(second)) == second.any()
        assert not layout_of(first).repeats
        outcomes.add(second.any())
    assert outcomes == {True, False}


def test_broadcasts_and_sliding_windows_repeat(whole):
    assert layout_of(np.broadcast_to(whole[:1], whole.shape)).repeats
    assert layout_of(np.lib.stride_tricks.sliding_window_view(whole, 3, axis=-1)).repeats
    assert not layout_of(np.broadcast_to(whole, (1, *whole.shape))).repeats
