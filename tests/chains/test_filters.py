"""Smoothing, noise and normalization give MONAI's results, and leave its random state."""

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest

import monai_fgbg as ours
from tests.helpers import assert_same, assert_same_state, blobs, dress

STEPS = {
    "smooth": lambda: mt.RandGaussianSmoothd("image", (0.2, 3), (0.5, 1), (1, 2), prob=0.8),
    "sampled": lambda: mt.RandGaussianSmoothd("image", approx="sampled", prob=1),
    "noise": lambda: mt.RandGaussianNoised(["image", "other"], 0.8, 0.5, 2),
    "fixed noise": lambda: mt.RandGaussianNoised("image", 1, sample_std=False),
    "normalize": lambda: mt.NormalizeIntensityd("image"),
    "normalize nonzero": lambda: mt.NormalizeIntensityd(["image", "other"], nonzero=True, channel_wise=True),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("shape", "tracked"), [((19, 15, 7), True), ((45, 47), True), ((9, 20, 12), False)])
def test_equals_monai(name, shape, tracked):
    image, label = blobs(shape)
    arrays = np.concatenate([image * label + 0 * image, 5 + image, 0 * image]), np.concatenate([label] * 3)
    case = dict(zip(("image", "other"), (dress(array, "meta") for array in arrays)))
    chain = mt.Compose([mt.RandSpatialCropd(list(case), -1), STEPS[name]()])
    fast = ours.accelerate(chain)
    assert "Numba" in str(fast.report)
    md.set_track_meta(tracked)
    for _ in range(5):
        found, expected = fast(case), chain({key: value.clone() for key, value in case.items()})
        for key in case:
            np.testing.assert_allclose(found[key], expected[key], atol=5e-6)
            assert type(found[key]) is type(expected[key])
        if tracked and "normalize" in name:
            np.testing.assert_allclose(fast.inverse(found)["image"], chain.inverse(expected)["image"], atol=1e-5)
        elif tracked:
            assert_same(found["image"].applied_operations, expected["image"].applied_operations)
    if "noise" in name:
        noises = fast.transforms[-1].steps[-1].transform, chain.transforms[-1]
        assert_same_state(*(each.rand_gaussian_noise.R for each in noises))


@pytest.mark.parametrize("seed", range(40))
def test_the_normal_stream_from_any_place(seed):
    kernels = pytest.importorskip("monai_fgbg.kernels.numba_noise")
    random = np.random.RandomState(seed)
    random.bytes(4 * (600 + seed))
    _, key, position, *_ = random.get_state()
    found = np.empty([2, 4, 6, 1000][seed % 4], np.float32)
    position = kernels.normal_pairs(key, position, 1.0, 2.0, found)
    np.testing.assert_allclose(found, random.normal(1, 2, len(found)), atol=1e-6)
    after = np.random.RandomState()
    after.set_state(("MT19937", key, position))
    assert after.bytes(16) == random.bytes(16)
