"""Smoothing, noise and normalization give MONAI's results, and leave its random state."""

import copy
import sys

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from scipy import stats

import monai_fgbg as ours
from monai_fgbg.kernels.operations import measured
from monai_fgbg.kernels.tasks import LOW
from tests.helpers import (
    KEYS,
    assert_close,
    assert_same,
    assert_same_state,
    blobs,
    dress,
    examples,
    two_channel_case,
    warnings_are,
)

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
    kernels = pytest.importorskip("monai_fgbg.kernels.backends.numba.noise")
    random = np.random.RandomState(seed)
    random.bytes(4 * (600 + seed))
    _, key, position, *_ = random.get_state()
    found = np.empty([2, 4, 6, 1000][seed % 4], np.float32)
    position = kernels.normal_pairs(key, position, 1.0, 2.0, found)
    np.testing.assert_allclose(found, random.normal(1, 2, len(found)), atol=1e-6)
    after = np.random.RandomState()
    after.set_state(("MT19937", key, position))
    assert after.bytes(16) == random.bytes(16)


def counted_noise(seed, *steps):
    chain = mt.Compose([mt.RandGaussianNoised("image", 1, 3, 2, sample_std=False), *steps]).set_random_state(seed)
    return ours.accelerate(chain, fast_noise=True)({"image": torch.zeros(2, 40, 41, 42)})["image"].as_tensor()


def test_fast_noise_is_normal_and_white():
    noise, other = ((counted_noise(seed).numpy() - 3) / 2 for seed in (0, 1))
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    for neighbors in (other, *(np.roll(noise, 1, axis) for axis in range(4))):
        assert abs(np.mean(noise * neighbors)) < 0.01 and abs(np.mean(noise**2 * neighbors**2) - 1) < 0.04


def test_fast_noise_depends_on_the_voxel_alone(monkeypatch):
    whole = counted_noise(0)
    box = counted_noise(0, mt.SpatialCropd("image", roi_start=(3, 4, 5), roi_end=(9, 20, 40)))
    assert torch.equal(box, whole[:, 3:9, 4:20, 5:40])
    monkeypatch.setitem(sys.modules, "numba", None)  # plain torch, which is what a GPU runs
    with warnings_are("ignore"):
        np.testing.assert_allclose(counted_noise(0), whole, atol=1e-4)


@pytest.mark.parametrize(
    "name", [name for name in examples(3) if name not in ("affine to a size", "elastic to a size")]
)
@pytest.mark.slow
def test_patches_of_a_real_size(name):
    """Large arrays go through other kernels than small ones, and are made slab by slab."""
    chain = mt.Compose([mt.RandSpatialCropd(KEYS, (70, 66, 45)), examples(3)[name](), mt.RandAxisFlipd(KEYS, 1)])
    fast, case = ours.accelerate(chain.set_random_state(0)), two_channel_case((72, 70, 50))
    for _ in range(2):
        assert_close(fast(case), chain(copy.deepcopy(case)), 2e-4, ties=1e-4)


@pytest.mark.parametrize("odd", [0, -0.0, 1e-40, -np.inf, np.inf, np.nan, -np.nan])
@pytest.mark.parametrize("sign", [1, -1, None])
def test_extremes(odd, sign):
    values = np.random.default_rng(0).normal(size=(2, 5, 6, 70)).astype(np.float32)
    values = values if sign is None else sign * abs(values)
    values[1, 2, 3, 40] = odd
    for block in (values, values[:, ::-1, 1:, ::-1], values.transpose(0, 3, 1, 2), values[..., ::2], values[:, 2]):
        np.testing.assert_array_equal(measured(block, moments=False)[0, LOW:], (block.min(), block.max()))
