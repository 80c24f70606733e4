import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monai_fgbg as ours
from tests.helpers import (
    AFFINE,
    KEYS,
    assert_distributed,
    assert_same,
    assert_same_place,
    blobs,
    centers_of,
    dress,
    seeds,
    shapes,
    small_case,
    warnings_are,
)

BUILDERS = {
    "pos_neg": lambda size, **options: ours.RandCropByPosNegLabeld(KEYS, "label", size, **options),
    "classes": lambda size, **options: ours.RandCropByLabelClassesd(KEYS, "label", size, num_classes=3, **options),
    "regions": lambda size, **options: ours.RandCropByRegionsd(KEYS, "label", size, **options),
    "weighted": lambda size, **options: ours.RandWeightedCropd(KEYS, "label", size, **options),
}
builders = st.sampled_from(list(BUILDERS)).map(BUILDERS.get)
controls = st.fixed_dictionaries(
    {
        "keep_center": st.booleans(),
        "jitter": st.sampled_from([0, 0.5, 1]),
        "uniform": st.sampled_from([0, 1]),
        "exact_ratio": st.booleans(),
    }
)


def one_voxel(shape, at):
    label = np.zeros((1, *shape))
    label[(0, *at)] = 1
    return label


@given(builders, shapes(2, 3), st.sampled_from(["constant", "reflect", "edge"]), controls, st.booleans(), seeds)
def test_padded_patches_equal_np_pad_and_keep_their_place(build, shape, mode, options, as_volume, seed):
    size = np.random.default_rng(seed).integers(1, 30, len(shape))
    arrays = dict(zip(KEYS, blobs(shape, seed)))
    case = {key: dress(array, "meta") for key, array in arrays.items()}
    crop = build(size, num_samples=4, pad_mode=[mode, "constant"], pad_value=[-9, 7], on_empty="uniform", **options)
    with warnings_are("ignore"):
        samples = crop.set_random_state(seed)(ours.ToVolumed(KEYS)(case) if as_volume else case)
    for sample in samples:
        start = np.asarray(sample["image"].meta["crop_center"]).astype(int) - size // 2
        for key, key_mode, fill in (("image", mode, -9), ("label", "constant", 7)):
            extra = {"constant_values": fill} if key_mode == "constant" else {}
            padded = np.pad(arrays[key][0], 40, key_mode, **extra)
            np.testing.assert_array_equal(sample[key][0], padded[tuple(map(slice, start + 40, start + 40 + size))])
            origin = AFFINE[:, : len(shape)] @ start + AFFINE[:, 3]
            np.testing.assert_allclose(sample[key].affine, np.column_stack([AFFINE[:, :3], origin]))

        restored = crop.inverse(sample)["image"]
        expected = np.zeros(shape, np.float32)
        window = tuple(map(slice, np.maximum(start, 0), start + size))
        expected[window] = arrays["image"][0][window]
        np.testing.assert_array_equal(restored[0], expected)
        np.testing.assert_allclose(restored.affine, AFFINE, atol=1e-9)
        assert (restored.applied_operations, len(sample["image"].applied_operations)) == ([], 1)


def test_a_small_volume_is_padded_like_spatial_pad():
    image, label = blobs((5, 6, 7))
    patch = ours.RandCropByPosNegLabel((8, 9, 16), label, pad_mode="constant")(image)[0]
    expected = mt.SpatialPad((8, 9, 16))(image)
    assert torch.equal(patch, expected)
    assert torch.equal(patch.affine, expected.affine)


def test_a_fill_value_must_fit_the_dtype():
    case = small_case() | {"label": small_case()["label"].to(torch.uint8)}
    with pytest.raises(ValueError, match="-1000 does not fit.*uint8.*'label'"):
        BUILDERS["pos_neg"](40, pad_mode="constant", pad_value=-1000)(case)
    sample = BUILDERS["pos_neg"](40, pad_mode="constant", pad_value={"image": -1000})(case)[0]
    assert (sample["image"][0, 0, 0], sample["label"][0, 0, 0]) == (-1000, 0)


@pytest.mark.parametrize("cropper", [ours.RandCropByPosNegLabel, ours.RandWeightedCrop])
def test_keep_center_spreads_centers_evenly(cropper):
    with warnings_are("ignore"):
        centers = centers_of(cropper(12, num_samples=8000, keep_center=True), np.ones((1, 16, 16)))
    assert_distributed(np.bincount(centers @ [16, 1]), np.ones(256))


@pytest.mark.parametrize(("jitter", "rows", "columns"), [(1, range(8), range(7)), (0.5, range(2, 7), range(1, 6))])
def test_jitter_spreads_the_voxel_over_the_patch(jitter, rows, columns):
    crop = ours.RandCropByPosNegLabel((8, 7), neg=0, num_samples=6000, jitter=jitter)
    inside = (20, 20) - (centers_of(crop, one_voxel((40, 40), (20, 20))) - (4, 3))
    shares = np.zeros((8, 7))
    shares[np.ix_(rows, columns)] = 1
    assert_distributed(np.bincount(inside @ [7, 1], minlength=56), shares)


@pytest.mark.parametrize("keep_center", [False, True])
def test_jitter_never_loses_a_voxel_at_the_border(keep_center):
    label = one_voxel((12, 12), (0, 11))
    crop = ours.RandCropByPosNegLabel((6, 5), label, neg=0, num_samples=300, jitter=1, keep_center=keep_center)
    assert all(patch.sum() == 1 for patch in crop.set_random_state(0)(label))


def values_per_call(crop, label, calls):
    crop.set_random_state(0)
    drawn = []
    for _ in range(calls):
        crop.randomize(label)
        drawn.append([int(label[(0, *map(int, center))]) for center in crop.centers])
    return np.array(drawn)


@pytest.mark.parametrize("cropper", [ours.RandCropByPosNegLabel, ours.RandCropByRegions])
def test_exact_ratio(cropper):
    label = small_case("numpy")["label"]
    drawn = values_per_call(cropper(1, num_samples=4, exact_ratio=True), label, 200)
    assert set(drawn.sum(axis=1)) == {2}
    assert_distributed(drawn.sum(axis=0), np.ones(4))  # no position in the call is favored


@pytest.mark.slow
def test_exact_ratio_draws_remainders_without_bias():
    label = np.arange(4).reshape(1, 2, 2)
    drawn = values_per_call(ours.RandCropByLabelClasses(1, [1, 2, 7, 0], None, 4, 4, exact_ratio=True), label, 2000)
    counts = np.stack([(drawn == value).sum(axis=1) for value in range(4)], axis=1)
    assert (counts.min(axis=0).tolist(), counts.max(axis=0).tolist()) == ([0, 0, 2, 0], [1, 1, 3, 0])
    np.testing.assert_allclose(counts.mean(axis=0), [0.4, 0.8, 2.8, 0], atol=0.03)


@pytest.mark.parametrize(
    "crop",
    [
        ours.RandCropByPosNegLabel(6, pos=1, neg=0, uniform=2, num_samples=9000),
        ours.RandCropByRegions(6, pos=1, neg=0, uniform=2, num_samples=9000),
        ours.RandCropByLabelClasses(6, [0, 1, 1], None, 3, 9000, uniform=4, warn=False),  # class 2 is absent
        ours.RandWeightedCrop(6, 9000, uniform=2),
    ],
)
def test_a_third_on_foreground_and_the_rest_anywhere(crop):
    centers = centers_of(crop, one_voxel((10, 10), (4, 5)))
    shares = np.zeros((10, 10))
    shares[3:8, 3:8] = 2 / 3 / 25
    shares[4, 5] += 1 / 3
    assert_distributed(np.bincount(centers @ [10, 1], minlength=100), shares)


@pytest.mark.parametrize(
    "crop",
    [
        ours.RandCropByPosNegLabel(6, num_samples=2000, on_empty="uniform"),
        ours.RandCropByPosNegLabel(6, pos=0, neg=0, num_samples=2000, uniform=1),
        ours.RandCropByRegions(6, num_samples=2000, on_empty="uniform"),
        ours.RandCropByLabelClasses(6, [0, 1], None, 2, 2000, on_empty="uniform"),
    ],
)
def test_a_blank_case_yields_patches_anywhere(crop):
    blank = np.zeros((1, 10, 10))
    with warnings_are("error"):
        centers = centers_of(crop, blank, image=blank)
    assert_distributed(np.bincount((centers - 3) @ [5, 1]), np.ones(25))


@pytest.mark.parametrize("cropper", [ours.RandCropByPosNegLabel, ours.RandCropByRegions])
def test_croppers_that_scan_take_the_label_options(cropper):
    label = small_case("numpy")["label"]
    label[0, 16:] = -1
    label = np.concatenate([label, np.ones_like(label)])
    crop = cropper(1, num_samples=200, exact_ratio=True, ignore_values=[-1], label_channels=[0])
    assert np.bincount(values_per_call(crop, label, 1)[0]).tolist() == [100, 100]


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("options", [{}, {"keep_center": True}], ids=["shifted", "padded"])
@pytest.mark.parametrize("lazy", [False, True])
def test_invertd_after_spacing(name, options, lazy):
    case = small_case()
    weights = {"pos_neg": {"neg": 0}, "regions": {"neg": 0}, "classes": {"ratios": [0, 1, 0]}}.get(name, {})
    size = 16 if name == "weighted" else 30
    steps = [mt.Spacingd(KEYS, (0.5, 0.5), mode="nearest"), BUILDERS[name](size, num_samples=2, **weights, **options)]
    chain = mt.Compose(steps, lazy=lazy, overrides={"label": {"mode": "nearest"}}).set_random_state(0)
    samples = chain(case)
    with warnings_are("ignore"):
        prediction = samples[0] | {"pred": samples[0]["label"].clone()}
        restored = [
            mt.Invertd("pred", chain, orig_keys="label")(prediction)["pred"],
            chain.inverse(samples)[1]["label"],
        ]
    for label in restored:
        assert torch.equal(label, case["label"])
        assert_same_place(label, case["label"])


def test_the_array_form_inverts_in_a_compose():
    label = small_case()["label"]
    chain = mt.Compose([mt.Flip(0), ours.RandWeightedCrop(8, 2, mt.Flip(0)(label))])
    assert_same([patch.as_tensor() for patch in chain.inverse(chain(label))], [label.as_tensor()] * 2)
