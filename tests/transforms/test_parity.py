"""Changing one import gives the same seeded results."""

import inspect

import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import set_track_meta

import monai_fgbg as ours
from tests.helpers import (
    INDEX_KEYS,
    KEYS,
    assert_same,
    assert_same_state,
    backends,
    blobs,
    dress,
    layouts,
    seeds,
    shapes,
    warnings_are,
)
from tests.helpers.croppers import make_case, modes

SHARED_NAMES = [name for name in ours.__all__ if hasattr(mt, name)]
index_kinds = st.sampled_from(["none", "dense", "compact"])


@pytest.mark.parametrize("name", SHARED_NAMES)
def test_signatures(name):
    mine, theirs = getattr(ours, name), getattr(mt, name)
    methods = [method for method in ("__init__", "__call__", "randomize") if hasattr(theirs, method)]
    pairs = [(getattr(mine, m), getattr(theirs, m)) for m in methods] if inspect.isclass(mine) else [(mine, theirs)]
    for pair in pairs:
        found, expected = (
            [(p.name, p.default) for p in inspect.signature(function).parameters.values() if p.kind != p.KEYWORD_ONLY]
            for function in pair
        )
        assert found == expected


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("FgBgToIndices", ()),
        ("FgBgToIndicesd", ("label",)),
        ("ClassesToIndices", ()),
        ("ClassesToIndicesd", ("label",)),
        ("RandCropByPosNegLabel", ((4, 4), None, 1, 3)),
        ("RandCropByPosNegLabeld", (KEYS, "label", (4, 4))),
        ("RandCropByLabelClasses", ((4, 4), [1, 2])),
        ("RandCropByLabelClassesd", (KEYS, "label", (4, 4))),
        ("RandWeightedCrop", ([4, 4],)),
        ("RandWeightedCropd", (KEYS, "label", (4, 4))),
        ("RandSpatialCrop", (4, 6)),
        ("RandSpatialCropd", (KEYS, 4)),
        ("RandSpatialCropSamples", (4, 2)),
        ("RandSpatialCropSamplesd", (KEYS, 4, 2)),
    ],
)
def test_public_attributes_and_traits(name, arguments):
    mine, theirs = (getattr(module, name)(*arguments) for module in (ours, mt))
    for attribute, value in vars(theirs).items():
        if attribute in ("cropper", "converter"):
            assert type(getattr(mine, attribute)).__name__ == type(value).__name__
        elif not attribute.startswith("_"):
            assert getattr(mine, attribute) == value, attribute
    assert mine.backend == theirs.backend
    for trait in (mt.Randomizable, mt.LazyTrait, mt.MultiSampleTrait, mt.MapTransform):
        assert isinstance(mine, trait) == isinstance(theirs, trait)


def compare(build, case, oracle_case, mode, seed):
    set_track_meta(mode != "untracked")
    try:
        mine, theirs = (build(module).set_random_state(seed) for module in (ours, mt))
        with warnings_are("ignore"):
            found, expected = mine(case, lazy=mode == "lazy"), theirs(oracle_case, lazy=mode == "lazy")
        assert_same(found, expected)
        assert [list(sample) for sample in found] == [list(sample) for sample in expected]
        assert_same_state(mine.cropper.R, theirs.cropper.R)
        np.testing.assert_array_equal(*([np.asarray(c) for c in each.cropper.centers] for each in (mine, theirs)))
    finally:
        set_track_meta(True)


@given(shapes(2, 3), backends, layouts, modes, index_kinds, seeds)
def test_pos_neg(shape, backend, layout, mode, kind, seed):
    case, size = make_case(shape, seed, backend, layout)
    cases, keys = [case, case], {}
    if kind != "none":
        options = {"image_key": "image", "image_threshold": -9}
        cases = [
            ours.FgBgToIndicesd("label", compact=kind == "compact", **options),
            mt.FgBgToIndicesd("label", **options),
        ]
        cases, keys = [indexer(case) for indexer in cases], INDEX_KEYS

    def build(module):
        return module.RandCropByPosNegLabeld(KEYS, "label", size, 2, 1, 16, "image", -9, allow_smaller=True, **keys)

    compare(build, *cases, mode, seed)


@given(shapes(2, 3), backends, layouts, modes, index_kinds, seeds)
def test_classes(shape, backend, layout, mode, kind, seed):
    case, size = make_case(shape, seed, backend, layout)
    cases, key = [case, case], None
    if kind != "none":
        indexer = ours.ClassesToIndicesd("label", num_classes=4, compact=kind == "compact")
        cases, key = [indexer(case), mt.ClassesToIndicesd("label", num_classes=4)(case)], "label_cls_indices"

    def build(module):
        return module.RandCropByLabelClassesd(KEYS, "label", size, [1, 2, 3, 1], 4, 16, None, 0, key, True)

    compare(build, *cases, mode, seed)


@given(shapes(2, 3), backends, layouts, modes, st.sampled_from(["float32", "float64", "int32", "uint8"]), seeds)
def test_weighted(any_block_size, shape, backend, layout, mode, dtype, seed):
    case, size = make_case(shape, seed, backend, layout)
    random = np.random.default_rng(seed)
    case["w"] = dress((random.random((2, *shape)) * 9 * (random.random(shape) < 0.5)).astype(dtype), backend, layout)
    compare(lambda module: module.RandWeightedCropd(KEYS, "w", size, 16), case, case, mode, seed)


def test_weighted_on_a_large_float32_tensor():
    """Here the rounding of MONAI's running sum decides which voxel is drawn."""
    weights = torch.rand(1, 200, 200, 100, generator=torch.Generator().manual_seed(0))
    croppers = [module.RandWeightedCrop((8, 8, 8), 200).set_random_state(0) for module in (ours, mt)]
    for cropper in croppers:
        cropper.randomize(weights)
    assert_same(*(cropper.centers for cropper in croppers))


@pytest.mark.parametrize("dtype", ["uint16", ">f4", "bool"])
def test_array_form_and_odd_arrays(dtype):
    image, label = blobs((12, 14, 5, 6))
    image = np.abs(image * 50).astype(dtype)[:, ::-1]
    image.flags.writeable = False
    native = image.astype(image.dtype.newbyteorder("="))
    mine, theirs = (module.RandCropByPosNegLabel(3, label, num_samples=16).set_random_state(0) for module in (ours, mt))
    assert_same(mine(image), theirs(native))
    assert_same(mine(label, randomize=False), theirs(label, randomize=False))


@pytest.mark.parametrize("lazy", [False, True])
def test_in_a_chain(lazy):
    def run(module):
        steps = [
            mt.Spacingd(KEYS, (2, 2, 2), mode="nearest"),
            module.FgBgToIndicesd("label"),
            module.RandCropByPosNegLabeld(KEYS, "label", 6, num_samples=16, **INDEX_KEYS),
            mt.RandFlipd(KEYS, 0.5, 0),
        ]
        case = dict(zip(KEYS, (dress(array, "meta") for array in blobs((14, 15, 9)))))
        return mt.Compose(steps, lazy=lazy, overrides={"label": {"mode": "nearest"}}).set_random_state(5)(case)

    assert_same(run(ours), run(mt))


def test_monai_croppers_take_our_indices():
    case = dict(zip(KEYS, (dress(array, "meta") for array in blobs((20, 21, 9)))))
    indexed = ours.FgBgToIndicesd("label", compact=True)(case)
    found = mt.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=16, **INDEX_KEYS).set_random_state(0)(indexed)
    assert_same(found, mt.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=16).set_random_state(0)(case))
    crop = mt.RandCropByLabelClassesd(KEYS, "label", 4, num_classes=3, num_samples=16, indices_key="label_cls_indices")
    indexed = ours.ClassesToIndicesd("label", num_classes=3, compact=True)(case)
    assert_same(crop.set_random_state(0)(indexed), crop.set_random_state(0)(case))


def test_a_subclass_can_choose_the_centers():
    def run(module):
        class Fixed(module.RandCropByPosNegLabel):
            def randomize(self, *_):
                self.centers = ((1, 5), (9, 9))

        return Fixed(6, num_samples=2)(blobs((10, 12))[0])

    assert_same(run(ours), run(mt))


def test_real_ct(real_data):
    files = {key: real_data / "abdomen_ct" / f"{key}.nii.gz" for key in KEYS}
    case = mt.Compose([mt.LoadImaged(KEYS, ensure_channel_first=True), mt.Orientationd(KEYS, "LPS")])(files)
    indexed = ours.FgBgToIndicesd("label", image_key="image", compact=True)(case)
    found = ours.RandCropByPosNegLabeld(KEYS, "label", 47, num_samples=16, **INDEX_KEYS).set_random_state(0)(indexed)
    oracle = mt.RandCropByPosNegLabeld(KEYS, "label", 47, num_samples=16, image_key="image").set_random_state(0)
    assert_same(found, oracle(case))
