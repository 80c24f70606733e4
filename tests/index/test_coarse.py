import pickle
import subprocess
import sys

import monai.transforms as mt
import numpy as np
import pytest
from hypothesis import given

import monai_fgbg as ours
from tests.helpers import KEYS, assert_same, blobs, dress, refused, seeds, shapes, warnings_are
from tests.helpers.croppers import INDEXER, MASK_KEYS, enlarged


@given(shapes(max_rank=3, longest=7), seeds)
def test_equals_monai_on_the_enlarged_mask(any_block_size, coarse, seed):
    random = np.random.default_rng(seed)
    shape = [int(length * random.uniform(1, 4)) for length in coarse]
    shape[-1] *= int(random.choice([1, 60]))  # long rows are stored as runs, short ones as bits
    mask = random.random((1, *coarse)) < 0.4
    result = INDEXER({"mask": mask, "image": np.empty((2, *shape))})
    for key, dense in zip(MASK_KEYS.values(), mt.utils.map_binary_to_indices(enlarged(mask, shape))):
        for index in (result[key], pickle.loads(pickle.dumps(result[key]))):
            np.testing.assert_array_equal(np.asarray(index), dense)
            assert index.spatial_shape == tuple(shape)


def test_crops_equal_monai_on_the_enlarged_mask():
    image, mask = blobs((50, 67))[0], blobs((12, 13), classes=2)[1]
    crop = ours.RandCropByPosNegLabeld("image", "mask", 9, num_samples=32, **MASK_KEYS).set_random_state(1)
    oracle = mt.RandCropByPosNegLabeld(KEYS, "label", 9, num_samples=32).set_random_state(1)
    expected = oracle({"image": image, "label": enlarged(mask, (50, 67))})
    found = crop(INDEXER({"image": image, "mask": mask}))
    assert_same([sample["image"] for sample in found], [sample["image"] for sample in expected])


def test_bad_references():
    with pytest.raises(ValueError, match="compact=True"):
        ours.FgBgToIndicesd("mask", reference_key="image")
    with pytest.raises(ValueError, match=r"\(8, 8\).*not a coarser.*\(4, 16\)"):
        INDEXER({"mask": np.ones((1, 8, 8)), "image": np.ones((1, 4, 16))})


SLIDE = """
import sys, numpy as np, zarr, monai_fgbg as ours
slide = zarr.open(sys.argv[1], mode="w", shape=(3, 100_000, 100_000), chunks=(3, 512, 512), dtype="u1", fill_value=0)
slide[:, 80_000:81_600, 90_000:91_600] = 200
mask = np.zeros((6250, 6250), np.uint8)
mask[5000:5100, 5625:5725] = 1
np.save(sys.argv[1] + ".npy", mask)
case = ours.ToVolumed(["image", "mask"], axes=["CYX", "YX"])({"image": sys.argv[1], "mask": sys.argv[1] + ".npy"})
case = ours.FgBgToIndicesd("mask", compact=True, reference_key="image")(case)
keys = {"fg_indices_key": "mask_fg_indices", "bg_indices_key": "mask_bg_indices"}
samples = ours.RandCropByPosNegLabeld("image", "mask", 256, neg=0, num_samples=16, **keys)(case)
assert all(sample["image"][0, 128, 128] == 200 for sample in samples)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_whole_slide_stays_under_a_gigabyte(tmp_path):
    peak_kib = subprocess.check_output([sys.executable, "-c", SLIDE, str(tmp_path / "slide.zarr")])
    assert int(peak_kib) * 1024 < 1e9


@pytest.mark.parametrize("how", ["plain", "accelerated", "volume", "padded"])
@pytest.mark.parametrize("keys", [["image", "mask"], ["mask", "image"], ["mask"]])
@pytest.mark.parametrize(("coarse", "fine"), [((12, 13), (50, 67)), ((3, 10, 4), (11, 10, 30))])
def test_the_mask_among_the_keys(how, keys, coarse, fine):
    image, mask = dress(blobs(fine)[0], "meta"), (blobs(coarse)[0] > 0).astype(np.int16)
    options = {"num_samples": 16} | ({"keep_center": True, "pad_mode": "reflect"} if how == "padded" else {})
    crop = ours.RandCropByPosNegLabeld(keys, "mask", 9, **options, **MASK_KEYS)
    chain = mt.Compose([INDEXER, crop, mt.RandFlipd(keys, 0.5, 0)])
    allow = None if "image" in keys else "separate-moves"
    chain = ours.accelerate(chain, allow=allow) if how == "accelerated" else chain
    oracle = ours.RandCropByPosNegLabeld if how == "padded" else mt.RandCropByPosNegLabeld
    oracle = mt.Compose([oracle(keys, "mask", 9, **options), mt.RandFlipd(keys, 0.5, 0)])
    with warnings_are("error"):
        found = chain.set_random_state(1)({"image": image, "mask": ours.Volume(mask) if how == "volume" else mask})
    expected = oracle.set_random_state(1)({"image": image, "mask": dress(enlarged(mask, fine), "meta")})
    for mine, theirs in zip(found, expected, strict=True):
        for key in keys:
            assert_same([mine[key].as_tensor(), mine[key].affine], [theirs[key].as_tensor(), theirs[key].affine])


def test_the_array_form_cuts_the_mask_too():
    image, mask = blobs((50, 67))[0], blobs((12, 13), classes=2)[1]
    indices = ours.FgBgToIndices(compact=True)(mask, reference=image)
    found = ours.RandCropByPosNegLabel(9, num_samples=16).set_random_state(0)(mask, mask, None, *indices)
    fine = enlarged(mask, (50, 67))
    assert_same(found, mt.RandCropByPosNegLabel(9, num_samples=16).set_random_state(0)(fine, fine))


def test_a_transposed_mask_and_a_forgotten_reference_are_refused():
    case = {"mask": np.ones((1, 40, 30)), "image": np.ones((1, 300, 400))}
    with refused("transposed-mask", "'mask'", "reverse_indexing=False"):
        INDEXER(case)
    with warnings_are("error"):
        ours.FgBgToIndicesd("mask", compact=True, reference_key="image", allow="transposed-mask")(case)
        INDEXER(case | {"mask": np.ones((1, 30, 40))})
    with pytest.raises(ValueError, match="reference_key"):
        ours.RandCropByPosNegLabeld("image", "mask", 4)(case | {"mask": np.eye(30)[None]})
