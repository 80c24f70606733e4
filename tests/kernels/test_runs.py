"""Runs, components and surfaces beside SciPy and scikit-image, with Numba and without."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist
from skimage import measure

import monai_fgbg as ours
from monai_fgbg._core.compiled import on_plain_torch
from monai_fgbg.kernels.runs import components, decode, encode
from monai_fgbg.kernels.surfaces import NORMS, distances, surface
from tests.helpers import seeds, shapes
from tests.helpers.labels import label_map

either_backend = pytest.mark.parametrize("backend", [nullcontext, on_plain_torch], ids=["numba", "numpy"])


@either_backend
@given(shapes(2, 3, 12), st.integers(1, 3), seeds)
def test_components_are_those_of_scikit_image_in_raster_order(backend, shape, connectivity, seed):
    label, connectivity = label_map(shape, seed), min(connectivity, len(shape))
    with backend():
        runs = encode(label)
        found = components(runs, runs.values, connectivity)
        np.testing.assert_array_equal(decode(runs), label)
        ids = decode(runs._replace(values=found.ids))
    expected = measure.label(label, connectivity=connectivity)
    in_raster_order = {old: new for new, old in enumerate(dict.fromkeys([0, *expected.flat]))}
    assert ids.ravel().tolist() == [in_raster_order[old] for old in expected.flat]
    np.testing.assert_array_equal(found.sizes[1:], np.bincount(ids.ravel())[1:])
    np.testing.assert_array_equal(found.keys[ids], label)


@either_backend
@given(shapes(4, 4, 6), st.integers(1, 4), seeds)
def test_runs_with_one_key_are_joined_along_four_axes(backend, shape, connectivity, seed):
    label = label_map(shape, seed, classes=6)
    with backend():
        runs = encode(label)
        ids = decode(runs._replace(values=components(runs, runs.values > 3, connectivity).ids))
    np.testing.assert_array_equal(ids, ndimage.label(label > 3, ndimage.generate_binary_structure(4, connectivity))[0])


@either_backend
def test_more_regions_and_classes_than_a_byte_holds(backend):
    label = np.random.default_rng(0).integers(0, 3, (1, 60, 60)) * 256
    with backend():
        index, _ = ours.RegionsToIndices(connectivity=1)(label)
    expected = np.bincount(measure.label(label[0], connectivity=1).ravel())[1:]
    assert len(expected) > 256 and index.region_sizes.tolist() == expected.tolist()


@given(shapes(2, 3, 14), st.sampled_from(NORMS), seeds)
def test_distances_between_surfaces_equal_brute_force(shape, norm, seed):
    masks = [label_map(shape, seed + offset) > 1 for offset in (0, 1)]
    spacing = np.random.default_rng(seed).uniform(0.3, 4, len(shape))
    points = [np.argwhere(mask ^ ndimage.binary_erosion(mask)) for mask in masks]
    surfaces = [surface(runs := encode(mask), runs.values) for mask in masks]
    assert [each.columns.tolist() for each in surfaces] == [each[:, -1].tolist() for each in points]
    if len(points[1]):
        name = {"taxicab": "cityblock", "chessboard": "chebyshev"}.get(norm, norm)
        expected = cdist(points[0] * spacing, points[1] * spacing, name).min(1)
        np.testing.assert_allclose(distances(*surfaces, spacing, norm), expected, rtol=1e-6)
