import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.transforms import utils as oracle

import monai_fgbg as ours
from tests.helpers import assert_same, assert_same_state, blobs, seeds, shapes, warnings_are

CONTAINERS = st.sampled_from([np.asarray, lambda index: torch.tensor(index[:]), list, lambda index: index])


def sizes_for(shape, seed):
    return [int(np.random.default_rng([seed, axis]).integers(-1, length + 3)) for axis, length in enumerate(shape)]


@given(shapes(), seeds)
def test_correct_crop_centers(shape, seed):
    size = sizes_for(shape, seed)
    centers = np.random.default_rng(seed).integers(-3, 12, (16, len(shape)))
    expected = tuple(oracle.correct_crop_centers(list(center), size, shape, True) for center in centers)
    assert_same(ours.correct_crop_centers(centers, size, shape, True), expected)
    assert_same(ours.correct_crop_centers(list(torch.tensor(centers[0])), size, shape, True), expected[0])


@given(shapes(), st.sampled_from([0, 0.3, 1]), CONTAINERS, seeds)
def test_pos_neg_centers(shape, ratio, container, seed):
    indices = ours.map_binary_to_indices(blobs(shape, seed, 2)[1], compact=True)
    states = np.random.RandomState(seed), np.random.RandomState(seed)
    shared = (sizes_for(shape, seed), 32, ratio, shape)
    with warnings_are("ignore"):
        found = ours.generate_pos_neg_label_crop_centers(*shared, *map(container, indices), states[0], True)
        expected = oracle.generate_pos_neg_label_crop_centers(*shared, *map(np.asarray, indices), states[1], True)
    assert_same(found, expected)
    assert_same_state(*states)


@given(shapes(), st.sampled_from([None, [1, 2, 0.5, 3]]), CONTAINERS, seeds)
def test_class_centers(shape, ratios, container, seed):
    indices = ours.map_classes_to_indices(blobs(shape, seed)[1], 4, compact=True)
    states = np.random.RandomState(seed), np.random.RandomState(seed)
    shared = (sizes_for(shape, seed), 32, shape)
    found, expected = (
        module.generate_label_classes_crop_centers(*shared, list(map(convert, indices)), ratios, state, True, False)
        for module, convert, state in ((ours, container, states[0]), (oracle, np.asarray, states[1]))
    )
    assert_same(found, expected)
    assert_same_state(*states)


def test_the_global_state_is_the_default():
    results = []
    for module in (ours, oracle):
        np.random.seed(3)
        results.append(module.generate_pos_neg_label_crop_centers(3, 16, 0.5, (9, 9), [1, 40, 70], [5, 33]))
    assert_same(*results)


def test_long_axes():
    assert ours.correct_crop_centers([60_000], 64, [70_000]) == (60_000,)
    position = np.array([90_000 * 100_000 + 80_000])
    centers = ours.generate_pos_neg_label_crop_centers(64, 1, 1, (100_000, 100_000), position, position)
    assert centers == ((90_000, 80_000),)


def test_a_patch_larger_than_the_volume():
    with pytest.raises(ValueError, match=r"\(8, 8\) against \(9, 7\).*pad_mode"):
        ours.correct_crop_centers([1, 1], 8, [9, 7])
