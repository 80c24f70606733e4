import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import DataLoader, Dataset

import monai_fgbg as ours
from tests.helpers import KEYS, assert_same_place, blobs, dress, small_case

BOXES = [[1, 2, 3, 5, 7, 9], [0, 0, 0, 10, 11, 12]]


@pytest.mark.parametrize("wrap", [lambda image: image, ours.Volume])
@pytest.mark.parametrize(
    "form", [list, np.array, torch.tensor, lambda boxes: [tuple(map(slice, b[:3], b[3:])) for b in boxes]]
)
def test_equals_spatial_crop(wrap, form):
    image = dress(blobs((10, 11, 12))[0], "meta")
    patches = ours.CropByROI(form(BOXES))(wrap(image)) + ours.CropByROI()(wrap(image), form(BOXES)[0])
    for patch, box in zip(patches, [*BOXES, BOXES[0]], strict=True):
        expected = mt.SpatialCrop(roi_start=box[:3], roi_end=box[3:])(image)
        assert torch.equal(patch, expected)
        assert torch.equal(patch.affine, expected.affine)


def test_lazy_equals_eager():
    steps = [mt.Flipd(KEYS, 0), ours.CropByROId(KEYS, [20, 18, 30, 25]), mt.Flipd(KEYS, 1)]
    (lazy,), (eager,) = (mt.Compose(steps, lazy=lazy)(small_case()) for lazy in (True, False))
    assert torch.equal(lazy["image"], eager["image"])
    assert_same_place(lazy["image"], eager["image"])


def test_a_box_per_channel():
    image = np.random.default_rng(0).random((2, 9, 9))
    crop = ours.CropByROId(KEYS, roi_key="roi", per_channel=True, pad_mode="edge")
    (sample,) = crop({"image": image, "label": image[:1], "roi": [[0, 1, 3, 5], [7, 5, 10, 9]]})
    np.testing.assert_array_equal(sample["image"], [image[0, :3, 1:5], image[1, [7, 8, 8], 5:]])
    np.testing.assert_array_equal(sample["label"], [image[0, :3, 1:5], image[0, [7, 8, 8], 5:]])
    assert "roi" not in sample
    with pytest.raises(ValueError, match="cannot be inverted"):
        crop.inverse(sample)


def test_boxes_follow_their_file_under_shuffling_and_workers(tmp_path):
    rois, items = {}, []
    for number in range(6):
        path = tmp_path / f"case{number}" / "image.npy"
        path.parent.mkdir()
        np.save(path, 100 * number + np.arange(64).reshape(8, 8))
        rois[f"case{number}/image.npy" if number % 2 else path] = [number, 1, number + 2, 3]
        items.append({"image": path, "number": number})
    dataset = Dataset(items, [ours.ToVolumed("image"), ours.CropByROId("image", rois)])
    loader = DataLoader(dataset, shuffle=True, num_workers=2)
    corners = {int(batch["number"]): int(batch["image"][0, 0, 0, 0]) for batch in loader}
    assert corners == {number: 108 * number + 1 for number in range(6)}


@pytest.mark.parametrize(
    ("roi", "options", "message"),
    [
        ([4, 4, 4, 9], {}, "is empty"),
        ([], {}, "no ROIs"),
        ([30, 0, 33, 4], {}, "out of range"),
        ([-1, 0, 3, 4], {}, "out of range"),
        ([32, 0, 36, 4], {"pad_mode": "edge"}, "out of range"),
        ([0, 0, 0, 4, 4, 4], {}, "needs 4 numbers"),
        ([[0, 1], [4, 5]], {}, "needs 4 numbers"),
        ([0.5, 0, 4, 4], {}, "whole numbers"),
        ([[0, 0, 4, 4], [0, 0, 4, 5]], {"per_channel": True}, "unequal sizes"),
    ],
)
def test_bad_boxes_name_the_case(roi, options, message):
    case = small_case() | {"roi": roi}
    case["image"].meta["filename_or_obj"] = "case7.nii"
    with pytest.raises(ValueError, match=message) as caught:
        ours.CropByROId(KEYS, roi_key="roi", **options)(case)
    assert "case7.nii" in str(caught.value)


def test_unknown_file_name():
    case = small_case()
    crop = ours.CropByROId(KEYS, {"7.nii": [0, 0, 2, 2]})
    with pytest.raises(ValueError, match="none in its metadata"):
        crop(case)
    case["image"].meta["filename_or_obj"] = "case7.nii"
    with pytest.raises(ValueError, match="no entry for case7.nii"):
        crop(case)


@pytest.mark.parametrize("options", [{"copy": True}, {"pad_mode": "edge"}, {"per_channel": True}])
def test_a_crop_that_runs_at_once_keeps_the_overrides_of_a_lazy_chain(options):
    """Without the override, MONAI resamples a pending label linearly."""
    label, roi = small_case()["label"], [[4, 36, 20, 52]]
    steps = [mt.Spacingd("label", (0.5, 0.5)), ours.CropByROId("label", roi, **options)]
    (sample,) = mt.Compose(steps, lazy=True, overrides={"label": {"mode": "nearest"}})({"label": label})
    steps = [mt.Spacing((0.5, 0.5)), ours.CropByROI(roi, **options)]
    (patch,) = mt.Compose(steps, lazy=True, overrides={"mode": "nearest"})(label)
    assert [each.as_tensor().unique().tolist() for each in (sample["label"], patch)] == [[0, 1]] * 2
