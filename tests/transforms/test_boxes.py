"""Detection boxes. MONAI's box transforms are the oracle, and for rotations the voxels of the patch are."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.apps.detection.transforms import dictionary as mb
from monai.apps.detection.transforms.array import SpatialCropBox
from monai.data import MetaTensor
from monai.data.box_utils import spatial_crop_boxes
from scipy import ndimage

import monai_fgbg as ours
from tests.helpers import KEYS, assert_same, backends, blobs, dress, refused, seeds, warnings_are

BOXES = {"box_key": "box", "box_label_keys": ["kind", "name"]}
CROPPERS = {
    "pos/neg": lambda **more: ours.RandCropByPosNegLabeld(KEYS, "label", 8, num_samples=4, **more),
    "classes": lambda **more: ours.RandCropByLabelClassesd(KEYS, "label", 8, None, 3, 4, warn=False, **more),
    "regions": lambda **more: ours.RandCropByRegionsd(KEYS, "label", 8, num_samples=4, **more),
    "weighted": lambda **more: ours.RandWeightedCropd(KEYS, "label", 8, 4, **more),
    "samples": lambda **more: ours.RandSpatialCropSamplesd(KEYS, 8, 4, **more),
    "one": lambda **more: ours.RandSpatialCropd(KEYS, 8, **more),
}
OBJECTS = [(slice(4, 14), slice(6, 12)), (slice(20, 26), slice(22, 36)), (slice(30, 38), slice(3, 11))]


def random_case(rank, seed, backend="meta", count=6):
    random, shape = np.random.default_rng(seed), (17, 20, 12)[:rank]
    lows = random.integers(-4, 4 * np.array(shape), (count, rank)) / 4
    boxes = np.hstack([lows, lows + random.integers(0, 30, (count, rank)) / 4]).astype(np.float32)
    case = dict(zip(KEYS, (MetaTensor(array) for array in blobs(shape, seed))))
    return case | {
        "box": dress(boxes, backend),
        "kind": dress(np.arange(count), backend),
        "name": list("abcdef"[:count]),
    }


def drawn_case(dtype=np.float32):
    """The label holds the kind of each box in exactly its voxels."""
    label = np.zeros((1, 40, 44), dtype)
    for kind, window in enumerate(OBJECTS, 1):
        label[0][window] = kind
    boxes = np.array([[y.start, x.start, y.stop, x.stop] for y, x in OBJECTS])
    return {"image": label.copy(), "label": label, "box": boxes, "kind": np.arange(1, 4), "name": list("abc")}


def drawn_crop(size=20, **more):
    return ours.RandCropByPosNegLabeld(KEYS, "label", size, num_samples=8, **BOXES, **more)


def assert_on_their_objects(samples):
    for sample in samples:
        found = ndimage.find_objects(np.asarray(sample["label"][0]).astype(int))
        expected = {kind: [at.start for at in w] + [at.stop for at in w] for kind, w in enumerate(found, 1) if w}
        assert dict(zip(sample["kind"].tolist(), sample["box"].tolist())) == expected


def listed(result):
    return result if isinstance(result, list) else [result]


@given(st.sampled_from(list(CROPPERS)), st.sampled_from([2, 3]), backends, st.booleans(), st.booleans(), seeds)
def test_each_patch_has_monais_boxes(name, rank, backend, padded, fast, seed):
    case, crop = random_case(rank, seed, backend), CROPPERS[name](keep_center=padded, **BOXES)
    with warnings_are("ignore"):
        samples = listed((ours.accelerate([crop]) if fast else crop).set_random_state(seed)(case))
    for sample in samples:
        start = sample["image"].affine[:rank, 3].long()
        boxes, kept = spatial_crop_boxes(case["box"], start.tolist(), (start + 8).tolist())
        assert (type(sample["box"]), sample["box"].dtype, sample["box"].shape) == (
            type(boxes),
            boxes.dtype,
            boxes.shape,
        )
        assert (sample["box"].tolist(), sample["kind"].tolist()) == (boxes.tolist(), case["kind"][kept].tolist())
        assert sample["name"] == [case["name"][at] for at in sample["kind"].tolist()]
    assert_same(case, random_case(rank, seed, backend))


def test_the_boxes_can_be_the_rois():
    case = drawn_case()
    samples = ours.CropByROId(KEYS, roi_key="box", **BOXES)(case)
    for sample, window in zip(samples, OBJECTS, strict=True):
        assert_same([sample["box"], sample["kind"]], list(SpatialCropBox(roi_slices=window)(case["box"], case["kind"])))


@pytest.mark.parametrize("empty", [[], np.empty(0), torch.empty(0, 4), [[30, 30, 35, 35]]])
def test_no_boxes_keep_their_width(empty):
    case = drawn_case() | {"box": empty, "kind": [1] * len(empty), "name": ["a"] * len(empty)}
    (sample,) = ours.CropByROId(KEYS, [0, 0, 8, 8], **BOXES)(case)
    assert (sample["box"].shape, sample["kind"].shape, sample["kind"].dtype) == ((0, 4), (0,), np.int64)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("step", ["flip", "turn", "zoom"])
def test_folded_steps_move_them_as_monai_does(rank, step):
    mine, theirs = {
        "flip": (mt.Flipd(KEYS, 1), mb.FlipBoxd(KEYS, "box", "image", 1)),
        "turn": (mt.Rotate90d(KEYS, 3), mb.RotateBox90d(KEYS, "box", "image", 3)),
        "zoom": (
            mt.Zoomd(KEYS, 2, "nearest", keep_size=False),
            mb.ZoomBoxd(KEYS, "box", "image", [2] * rank, keep_size=False),
        ),
    }[step]
    case = random_case(rank, 3)
    case["box"] = case["box"].round()
    crop = ours.RandSpatialCropSamplesd(KEYS, (8, 10, 9)[:rank], 16, **BOXES)
    found = ours.accelerate([crop, mine], resample_once=True).set_random_state(0)(case)
    expected = mt.Compose([crop, theirs]).set_random_state(0)(case)
    for key in ("box", "kind"):
        assert [sample[key].tolist() for sample in found] == [sample[key].tolist() for sample in expected]
    assert any(len(sample["box"]) for sample in found)


FLIPS = [mt.RandFlipd(KEYS, 0.5, 0), mt.RandRotate90d(KEYS, 0.7), mt.RandAxisFlipd(KEYS, 0.5)]
EXACT_CHAINS = {
    "after": [drawn_crop(), *FLIPS],
    "in containers": [drawn_crop(), mt.OneOf(FLIPS), mt.SomeOf(FLIPS)],
    "fixed moves": [drawn_crop(), mt.BorderPadd(KEYS, (1, 2, 3, 4)), mt.CenterSpatialCropd(KEYS, 21), *FLIPS],
    "before": [*FLIPS, drawn_crop()],
    "after another step": [drawn_crop(), mt.NormalizeIntensityd("image"), mt.EnsureTyped("box"), *FLIPS],
    "after a shift of integers": [drawn_crop(), mt.ShiftIntensityd("image", 1), *FLIPS],
    "padded": [drawn_crop(50, pad_mode="constant"), *FLIPS],
    "two crops": [drawn_crop(), ours.RandSpatialCropd(KEYS, 15), *FLIPS],
    "monai's box flip": [drawn_crop(), mb.RandFlipBoxd(KEYS, "box", "image", 0.5, 1), *FLIPS],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT_CHAINS)
@pytest.mark.parametrize("resample_once", [False, True])
def test_they_stay_on_their_objects(name, resample_once):
    with warnings_are("ignore"):
        fast = ours.accelerate(EXACT_CHAINS[name], resample_once=resample_once).set_random_state(0)
        assert_on_their_objects([sample for _ in range(3) for sample in fast(drawn_case(np.uint8))])
    assert not any(line.leaves_boxes for line in fast.report.lines)


@pytest.mark.parametrize(("before", "resample_once"), [(False, False), (False, True), (True, True)])
def test_a_rotated_box_is_the_smallest_around_its_object(before, resample_once):
    warp = mt.RandAffined(KEYS, prob=1, rotate_range=3, scale_range=(0.2, 0.2), mode="nearest", padding_mode="zeros")
    crop = drawn_crop(120, pad_mode="constant")
    fast = ours.accelerate([warp, crop] if before else [crop, warp], resample_once=resample_once).set_random_state(0)
    for sample in fast(drawn_case()):
        found = ndimage.find_objects(np.asarray(sample["label"][0]).astype(int))
        seen = np.array([[y.start, x.start, y.stop, x.stop] for y, x in found])
        slack = (seen - sample["box"]) * [1, 1, -1, -1]  # the tip of a corner can fall between voxels
        assert sample["box"].dtype == np.float32 and slack.min() >= -0.5 and slack.max() < 2


@pytest.mark.parametrize(
    "steps",
    [
        [mt.RandRotated(KEYS, 1, mode="bicubic")],
        [mt.RandGridDistortiond(KEYS)],
        [mt.Rand2DElasticd(KEYS, 4, (1, 2))],
        [mb.ConvertBoxModed("box", "xyxy", "xywh"), FLIPS[0]],
    ],
)
def test_a_step_that_leaves_them_behind_is_refused(steps):
    with refused("boxes-left-behind", type(steps[-1]).__name__, "'box'"):
        ours.accelerate([drawn_crop(), *steps])
    fast = ours.accelerate([drawn_crop(), *steps], allow="boxes-left-behind")
    *_, last = (line for line in fast.report.lines if line.name[0] != "(")
    assert (last.status, last.leaves_boxes) == ("run as it is", True)


def test_correct_chains_are_quiet_and_fixed_steps_stay_in_front():
    by_masks = [
        mb.BoxToMaskd("box", "mask", "kind", "image", 1),
        mt.RandRotated([*KEYS, "mask"], 1, mode="nearest"),
        mb.MaskToBoxd("box", "mask", "kind", 1),
    ]
    with warnings_are("error"):
        ours.accelerate([drawn_crop(), *by_masks])
        fast = ours.accelerate([mt.SpatialPadd(KEYS, 50, "end"), drawn_crop()], resample_once=True)
    assert (fast.report.lines[0].status, "boxes 'box' count" in fast.report.lines[0].reason) == ("cached", True)
    assert_on_their_objects(fast(drawn_case()))


@pytest.mark.parametrize("fast", [False, True])
def test_inversion_puts_them_back(fast):
    chain = ours.accelerate([drawn_crop(), *FLIPS]) if fast else mt.Compose([drawn_crop()])
    assert_on_their_objects([chain.inverse(sample) for sample in chain.set_random_state(0)(drawn_case())])


@pytest.mark.parametrize("how", ["collate", "loader", "cache", "selected"])
@pytest.mark.parametrize("size", [20, (40, 44)], ids=["unequal counts", "equal counts"])
def test_batches_have_one_entry_for_each_patch(tmp_path, how, size):
    if how == "collate":
        batch = ours.PatchCollate(dtype={"kind": torch.int32})([drawn_crop(size)(drawn_case())] * 2)
    else:
        chain = [drawn_crop(size), FLIPS[0], *[mt.SelectItemsd(list(drawn_case()))] * (how == "selected")]
        cache_dir = tmp_path if how == "cache" else None
        (batch,) = ours.PatchLoader([drawn_case()] * 2, chain, 2, device="cpu", cache_dir=cache_dir, progress=False)
    assert list(batch) == list(drawn_case())
    assert [(type(batch[key]), len(batch[key])) for key in ("box", "kind", "name")] == [(list, 16)] * 3
    assert {type(entry) for entry in batch["box"] + batch["kind"]} == {torch.Tensor}
    assert batch["kind"][0].dtype == (torch.int32 if how == "collate" else torch.int64)
    assert_on_their_objects([{key: values[at] for key, values in batch.items()} for at in range(16)])


def test_lists_on_request():
    batch = ours.PatchCollate(list_keys="box")([{"box": np.ones((1, 4)), "id": 1}] * 2)
    assert ([entry.shape for entry in batch["box"]], batch["id"].tolist()) == ([(1, 4)] * 2, [1, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"box": np.ones((3, 6))}, r"\(3, 6\).*2D"),
        ({"box": np.array([[9, 9, 2, 2]] * 3)}, "ConvertBoxToStandardModed"),
        ({"box": np.full((3, 4), np.nan)}, "nan"),
        ({"box": "boxes.csv"}, "not an array"),
        ({"kind": [1, 2]}, "'kind' must have one entry for each"),
        ({"kind": 1}, "'kind' must have one entry for each"),
    ],
)
def test_bad_boxes(change, message):
    with pytest.raises(ValueError, match=f"'box'.*{message}"):
        drawn_crop()(drawn_case() | change)


def test_bad_keys():
    for options in ({"box_key": "label"}, {"box_label_keys": "kind"}, {"box_key": "box", "box_label_keys": "label"}):
        with pytest.raises(ValueError, match="box_key"):
            ours.RandSpatialCropd(KEYS, 4, **options)
    with pytest.raises(ValueError, match="per_channel"):
        ours.CropByROId(KEYS, roi_key="rois", per_channel=True, box_key="box")
    images = {key: drawn_case()[key] for key in KEYS}
    with pytest.raises(KeyError, match="'box'"):
        drawn_crop()(images)
    assert "box" not in drawn_crop(allow_missing_keys=True)(images)[0]
