"""The kernels that repeat SciPy on whole volumes, beside it."""

import numpy as np
import pytest
from scipy import ndimage

from monai_fgbg.kernels.holes import fill_holes
from monai_fgbg.kernels.zoom import zoom_cubic, zoom_labels, zoom_linear

pytestmark = pytest.mark.slow  # for compiling


def zoomed(volume, shape, order):
    factors = np.divide(shape, volume.shape)
    return ndimage.zoom(volume.astype(float), factors, order=order, mode="nearest", grid_mode=True)


def shapes():
    """Simple ratios make ties. Some axes have one voxel, and the last pair has several blocks of columns."""
    random = np.random.default_rng(0)
    for _ in range(60):
        old = random.integers(1, 12, 3)
        yield (
            random,
            old,
            (old * random.integers(1, 4, 3) // random.integers(1, 3, 3) + (random.random(3) < 0.3)).clip(1),
        )
    yield random, (3, 140, 150), (5, 131, 160)


def test_the_spline_is_scipys():
    for random, old, new in shapes():
        volume = random.standard_normal(old, np.float32)
        zoom_cubic(volume, out := np.empty(new, np.float32), None)
        np.testing.assert_allclose(out, zoomed(volume, new, 3).clip(volume.min(), volume.max()), atol=2e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_linear_values_are_scipys(dtype):
    for random, old, new in shapes():
        volume = (random.standard_normal(old) * 10.0 ** random.integers(-6, 3)).astype(dtype)
        zoom_linear(volume, out := np.empty(new, dtype), [])
        np.testing.assert_array_equal(out, zoomed(volume, new, 1).astype(dtype))


@pytest.mark.parametrize("needs_half", [False, True])
def test_labels_win_by_scipys_weights(needs_half):
    values = np.array([-1, 0, 2, 300])
    for random, old, new in shapes():
        labels = random.choice(values, old).astype(np.int16)
        shares = np.stack([zoomed(labels == value, new, 1) for value in values], -1)
        if needs_half:
            expected = np.where(shares >= 0.5, values, -2).max(-1)
            expected[expected == -2] = 0
        else:
            is_best, nearest = shares == shares.max(-1, keepdims=True), zoomed(labels, new, 0)[..., None] == values
            expected = values[(is_best * (1 + nearest)).argmax(-1)]
        zoom_labels(labels, out := np.empty(new, np.int16), [], needs_half)
        np.testing.assert_array_equal(out, expected)


def test_holes_are_scipys():
    filled = 0
    for random, _, shape in shapes():
        mask = random.random(shape) < random.uniform(0.4, 0.9)
        expected = ndimage.binary_fill_holes(mask)
        filled += (expected != mask).sum()
        fill_holes(mask)
        np.testing.assert_array_equal(mask.view(np.uint8), expected)
    assert filled > 1000
