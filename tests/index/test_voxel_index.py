import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monai_fgbg as ours
from tests.helpers import seeds


def mixed_mask(seed):
    """Empty, full, sparse and dense stretches, so that every kind of segment occurs."""
    random = np.random.default_rng(seed)
    return np.concatenate([random.random(random.integers(1, 7000)) < p for p in random.choice([0, 1, 0.01, 0.6], 8)])


def index_of(mask):
    return ours.map_binary_to_indices(mask[None], compact=True)[0]


@given(seeds, st.sampled_from([1, 5, 300, 20_000]))
def test_lookups_equal_the_dense_array(seed, count):
    mask = np.append(mixed_mask(seed), True)
    index, dense = index_of(mask), np.flatnonzero(mask)
    ranks = np.random.default_rng(seed).integers(-len(dense), len(dense), count)
    assert len(index) == len(dense)
    np.testing.assert_array_equal(np.asarray(index), dense)
    np.testing.assert_array_equal(index[ranks], dense[ranks])
    np.testing.assert_array_equal(index[torch.tensor(ranks)[None]], dense[ranks][None])
    np.testing.assert_array_equal(index[3::-2], dense[3::-2])
    assert (index[0], index[-1], index[ranks[0]]) == (dense[0], dense[-1], dense[ranks[0]])


@pytest.mark.parametrize("key", [3, -4, [0, 3], 1.0, np.array([True, False, True]), (0, 1), 2**70])
def test_bad_keys(key):
    with pytest.raises(IndexError):
        index_of(np.array([1, 0, 1, 1]))[key]


def test_empty():
    index = index_of(np.zeros(10))
    assert (len(index), np.asarray(index).tolist(), index[[]].tolist(), list(index)) == (0, [], [], [])
    assert len(pickle.loads(pickle.dumps(index))) == 0


def test_is_immutable_and_shared_by_copies():
    index = index_of(np.array([1, 0, 1]))
    with pytest.raises(AttributeError):
        index.spatial_shape = (5,)
    np.asarray(index)[0] = 9
    assert list(index) == [0, 2]
    assert copy.deepcopy(index) is index
    assert repr(index).startswith("VoxelIndex(len=2, spatial_shape=(3,), nbytes=")


@given(seeds)
def test_survives_weights_only_loading(seed):
    mask, file = mixed_mask(seed), io.BytesIO()
    torch.save(index_of(mask), file)
    file.seek(0)
    np.testing.assert_array_equal(np.asarray(torch.load(file, weights_only=True)), np.flatnonzero(mask))


@pytest.mark.parametrize(
    ("field", "damage"),
    [
        ("rows", lambda rows: rows ^ 1),
        ("rows", lambda rows: rows[1:]),
        ("rows", lambda rows: rows.float()),
        ("ranks", lambda ranks: ranks + 1),
        ("starts", lambda starts: starts.flip(0)),
        ("starts", lambda starts: starts + 100),
        ("slots", lambda slots: slots + 1),
        ("shape", lambda shape: (10,)),
        ("affine", lambda affine: (1.0, 2.0, 3.0)),
        ("version", lambda version: None),
    ],
)
def test_damaged_state_is_refused(field, damage):
    state = index_of(np.arange(9000) % 3 == 0).__getstate__()
    state[field] = damage(state[field])
    with pytest.raises(ValueError, match="damaged"):
        object.__new__(ours.VoxelIndex).__setstate__(state)


def test_newer_format_is_refused():
    state = index_of(np.ones(4)).__getstate__() | {"version": 2}
    with pytest.raises(ValueError, match="format 2.*Upgrade"):
        object.__new__(ours.VoxelIndex).__setstate__(state)


@pytest.mark.slow
def test_positions_beyond_32_bits():
    row = np.zeros(70_000, bool)
    row[60_000] = True
    label = np.broadcast_to(row, (1, 70_000, 70_000))
    fg, bg = ours.map_binary_to_indices(label, compact=True)
    assert (fg[-1], len(bg), bg[-1]) == (69_999 * 70_000 + 60_000, 70_000 * 69_999, 70_000**2 - 1)
    assert pickle.loads(pickle.dumps(bg))[2**32] == 2**32 + 2**32 // 69_999 + (2**32 % 69_999 >= 60_000)
    patches = ours.RandCropByPosNegLabel(9, neg=0, num_samples=16).set_random_state(0)(label, None, None, fg, bg)
    assert all(patch[0, :, 4].all() for patch in patches)
