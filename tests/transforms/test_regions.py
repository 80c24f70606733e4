import io

import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import measure

import monai_fgbg as ours
from tests.helpers import (
    INDEX_KEYS,
    KEYS,
    assert_distributed,
    assert_same,
    blobs,
    centers_of,
    dress,
    layouts,
    seeds,
    shapes,
)

SIZES = np.array([400, 4, 36, 1])


def four_regions():
    label = np.zeros((1, 40, 40), np.uint8)
    label[0, :20, :20], label[0, 22:24, 2:4], label[0, 38, 38] = 1, 1, 2
    label[0, 26:36, 10:20], label[0, 27:35, 11:19] = 2, 0  # a ring, whose centroid lies outside it
    return label


@given(shapes(2, 3, 14), st.booleans(), layouts, seeds)
def test_the_index_lists_each_region(any_block_size, shape, connected, layout, seed):
    label = blobs(shape, seed)[1] * 1000
    regions = measure.label(label[0]) if connected else label[0]
    index, background = ours.RegionsToIndices(connected=connected)(dress(label, "torch", layout))
    file = io.BytesIO()
    torch.save(index, file)
    file.seek(0)
    ids = np.unique(regions[regions > 0])
    members = [np.flatnonzero(regions == region) for region in ids]
    for each in (index, torch.load(file, weights_only=True)):
        assert each.region_ids.tolist() == ids.tolist()
        assert each.region_sizes.tolist() == list(map(len, members))
        assert each.region_classes.tolist() == [label.ravel()[own[0]] for own in members]
        assert np.asarray(each).tolist() == each[:].tolist() == [voxel for own in members for voxel in own]
    np.testing.assert_array_equal(np.asarray(background), np.flatnonzero(label == 0))


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [1, 1, 1, 1]),
        ({"size_power": 1}, SIZES),
        ({"size_power": 0.5}, SIZES**0.5),
        ({"min_size": 4}, [1, 1, 1, 0]),
        ({"k_largest": 2}, [1, 0, 1, 0]),
        ({"class_weights": {1: 3, 2: 1, 9: 5}}, [3, 3, 1, 1]),
        ({"class_weights": [0, 1, 4], "k_largest": 1}, [1, 0, 4, 0]),
        ({"class_weights": {"2": 1}, "size_power": 1}, [0, 0, 36, 1]),
    ],
)
@pytest.mark.slow
def test_each_voxel_gets_its_share(options, shares):
    label = four_regions()
    centers = centers_of(ours.RandCropByRegions(1, neg=0, num_samples=40_000, **options), label)
    per_voxel = np.append(0, np.divide(shares, SIZES))[measure.label(label[0])]
    assert_distributed(np.bincount(centers @ [40, 1], minlength=1600), per_voxel)


def test_metadata_names_the_region_and_cached_equals_scanned():
    case = dict.fromkeys(KEYS, four_regions())
    samples = ours.RandCropByRegionsd(KEYS, "label", 1, num_samples=64).set_random_state(0)(case)
    regions = measure.label(case["label"][0])
    for patch in (sample["image"] for sample in samples):
        assert (patch.meta["region"], patch.meta["region_class"]) == (regions[patch.meta["crop_center"]], patch.item())
    crop = ours.RandCropByRegionsd(KEYS, "label", 1, num_samples=64, **INDEX_KEYS).set_random_state(0)
    assert_same(crop(ours.RegionsToIndicesd("label")(case)), samples)


def test_channels_have_regions_of_their_own():
    label = np.zeros((3, 4, 4))
    label[1, :2], label[2, 1:, :1], label[2, 3, 3] = 1, 1, 1
    index, _ = ours.RegionsToIndices()(label)
    assert (index.region_classes.tolist(), index.region_sizes.tolist()) == ([1, 2, 2], [8, 3, 1])
    with pytest.raises(ValueError, match="label_channels"):
        ours.RegionsToIndices(connected=False)(label)


def test_no_eligible_region_falls_back_to_background():
    label = four_regions()
    with pytest.warns(UserWarning, match="Num foregrounds 0"):
        centers = centers_of(ours.RandCropByRegions(1, num_samples=32, min_size=500), label)
    assert not label[(0, *centers.T)].any()


def test_a_voxel_index_is_refused():
    case = ours.FgBgToIndicesd("label", compact=True)(dict.fromkeys(KEYS, four_regions()))
    with pytest.raises(ValueError, match="RegionsToIndicesd"):
        ours.RandCropByRegionsd(KEYS, "label", 4, **INDEX_KEYS)(case)


def test_real_lesions_are_reached(real_data):
    label = mt.LoadImage(ensure_channel_first=True)(real_data / "ms_lesions/patient19_label.nii.gz")
    lesions = measure.label(label[0].numpy())
    by_voxel, by_region = (
        set(lesions[tuple(centers_of(cropper(1, neg=0, num_samples=500), label).T)])
        for cropper in (ours.RandCropByPosNegLabel, ours.RandCropByRegions)
    )
    assert lesions.max() == 98
    assert len(by_voxel) < 25 < 95 <= len(by_region)
