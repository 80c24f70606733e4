"""Spatial steps that pull the keys of a case apart, or misread their axes."""

import monai.transforms as mt
import numpy as np
import pytest
import tifffile
from monai.apps.detection.transforms.dictionary import AffineBoxToImageCoordinated
from monai.data import MetaTensor
from PIL import Image

import monai_fgbg as ours
from tests.helpers import KEYS, refused
from tests.helpers.rules import GRID, LOAD, MODES, WAYS, assert_quiet, assert_refused, organ_case, organs, saved

pytestmark = pytest.mark.usefixtures("any_size")
CROP = mt.RandSpatialCropd(KEYS, 12)


@pytest.mark.parametrize(
    "steps",
    [
        [CROP, mt.RandFlipd("image", 1e-9)],
        [CROP, mt.RandFlipd("image", 0.5), mt.RandFlipd("label", 0.5)],
        [mt.RandSpatialCropd("image", 8), mt.RandSpatialCropd("label", 8)],
        [mt.RandCropByPosNegLabeld(KEYS, "label", 8), mt.OneOf([mt.Rotate90d("label"), mt.Identityd(KEYS)])],
    ],
)
def test_a_label_that_shares_its_random_moves_with_no_image(steps, tmp_path):
    assert_refused("separate-moves", [LOAD, *steps], organ_case(tmp_path), "'image' and 'label' apart")


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_running_a_chain(way, tmp_path):
    with refused("separate-moves"):
        WAYS[way]([LOAD, CROP, mt.RandFlipd("image", 0.5)], organ_case(tmp_path), tmp_path / "cache")


@pytest.mark.parametrize(
    "steps",
    [
        [CROP, mt.CopyItemsd("image", names="view"), mt.RandFlipd("view", 0.5), mt.RandFlipd(KEYS, 0.5)],
        [mt.RandCropByPosNegLabeld("image", "label", 8), mt.RandFlipd("image", 0.5)],
        [mt.DeleteItemsd("label"), mt.RandSpatialCropd("image", 8), mt.RandFlipd("image", 0.5)],
    ],
    ids=["a second view", "a label that only guides", "no label"],
)
def test_separate_moves_that_are_intended(steps, tmp_path):
    assert_quiet([LOAD, *steps], organ_case(tmp_path))


def test_registration_moves_one_image(tmp_path):
    image, label = organs()
    case = saved(tmp_path, fixed=image, fixed_label=label, moving=image[::-1].copy(), moving_label=label)
    warp = mt.RandAffined(["moving", "moving_label"], (20, 20, 20), 1, 0.2, mode=MODES)
    assert_quiet([mt.LoadImaged(list(case), ensure_channel_first=True), warp], case)


def test_a_smaller_label_as_in_hovernet(tmp_path):
    steps = [LOAD, CROP, mt.CenterSpatialCropd("label", 6), mt.RandFlipd(KEYS, 0.5), mt.RandRotate90d(KEYS, 0.5)]
    assert assert_quiet(steps, organ_case(tmp_path))["label"].shape == (1, 6, 6, 6)


@pytest.mark.parametrize("resample_once", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        [mt.RandAffined(KEYS, (8, 8, 8), 1e-9, 0.2, mode=MODES)],
        [mt.Rand3DElasticd(KEYS, (1, 2), (1, 2), prob=1, spatial_size=(8, 8, 8), mode=MODES)],
    ],
)
def test_a_random_warp_of_keys_on_two_grids(steps, resample_once, tmp_path):
    case = organ_case(tmp_path) | saved(tmp_path, GRID * [2, 2, 2, 1], image=organs()[0][::2, ::2, ::2].copy())
    assert_refused("different-grids", [LOAD, *steps], case, "ResampleToMatchd", resample_once=resample_once)
    assert_quiet([LOAD, mt.ResampleToMatchd("image", "label"), *steps], case, resample_once=resample_once)


@pytest.mark.parametrize("crop", [mt.CropForegroundd(KEYS, "label"), CROP, mt.RandCropByPosNegLabeld(KEYS, "label", 8)])
def test_a_label_in_another_orientation_under_a_crop(crop, tmp_path):
    flipped = GRID @ [[-1, 0, 0, 23], *np.eye(4)[1:]]
    case = organ_case(tmp_path) | saved(tmp_path, flipped, label=organs()[1][::-1].copy())
    assert_refused("misaligned-keys", [LOAD, crop], case, "do not line up", "Orientationd")
    assert_quiet([LOAD, mt.Orientationd(KEYS, "RAS"), crop], case)


@pytest.mark.parametrize("channels", [(), (2,)])
def test_a_spatial_step_before_the_channel_axis(channels, tmp_path):
    case, load = saved(tmp_path, image=np.ones((20, 21, 22, *channels), np.float32)), mt.LoadImaged("image")
    assert_refused("missing-channel-axis", [load, mt.Spacingd("image", 1.7)], case, "EnsureChannelFirstd")
    assert_quiet([load, mt.EnsureChannelFirstd("image"), mt.Spacingd("image", 1.7)], case)


def test_a_new_spacing_after_a_transposition_as_in_deepgrow(tmp_path):
    steps = [mt.LoadImaged(KEYS), mt.Transposed(KEYS, [2, 0, 1]), mt.Spacingd(KEYS, (1, 1), mode=MODES)]
    assert assert_quiet(steps, organ_case(tmp_path))["image"].shape[0] == 20


def test_a_new_spacing_for_a_file_that_states_none(tmp_path):
    np.save(name := tmp_path / "image.npy", np.ones((1, 8, 9, 10), np.float32))
    steps = [mt.LoadImaged("image"), mt.Spacingd("image", 2)]
    assert_refused("unknown-voxel-size", steps, {"image": name}, "no voxel size", "image.npy")


@pytest.mark.parametrize("move", [mt.Spacingd(KEYS, 1, mode=MODES), mt.Orientationd(KEYS, "LPS")])
def test_boxes_under_a_fixed_step(move, tmp_path):
    case = organ_case(tmp_path, [1]) | {"box": np.array([[4.0, 6, 3, 9, 20, 17]])}
    crop = ours.RandSpatialCropd(KEYS, -1, box_key="box")
    assert_refused("boxes-left-behind", [LOAD, move, mt.EnsureTyped("box"), crop], case, "AffineBoxToImageCoordinated")
    assert_quiet([LOAD, mt.Orientationd(KEYS, "RAS"), mt.SpatialPadd(KEYS, 8), crop], case)
    in_the_world = case | {"box": (case["box"] - 0.5) * np.tile(GRID.diagonal()[:3], 2)}
    patch = assert_quiet([LOAD, move, AffineBoxToImageCoordinated("box", "image"), crop], in_the_world)
    places = np.argwhere(np.asarray(patch["label"][0]))
    assert np.allclose(patch["box"][0], [*places.min(0), *places.max(0) + 1], atol=1.01)


def test_boxes_on_an_image_that_has_an_affine_but_no_file():
    case = {"image": MetaTensor(organs()[0][None], GRID), "box": np.array([[4, 6, 3, 9, 20, 17]])}
    crop, pad = ours.RandSpatialCropd("image", -1, box_key="box"), mt.SpatialPadd("image", 8)
    for moves in (
        [mt.Spacingd("image", (1, 1, 1))],
        [pad, mt.Spacingd("image", (1, 1, 1))],
        [mt.SpatialPadd("image", 30)],
    ):
        assert_refused("boxes-left-behind", [*moves, crop], case)
    for still in (pad, mt.Spacingd("image", (2, 2, 3)), mt.Orientationd("image", "RAS")):
        assert assert_quiet([still, crop], case)["box"].tolist() == [[4, 6, 3, 9, 20, 17]]


def test_misaligned_cases_are_counted_before_a_uniform_crop(tmp_path):
    cases = [organ_case(tmp_path / str(at)) for at in range(3)]
    for at in (0, 2):
        saved(tmp_path / str(at), GRID * [-1, 1, 1, 1], label=organs()[1])
    with refused("misaligned-keys", "2 of 3"):
        list(ours.PatchLoader(cases, [LOAD, CROP], progress=False))


def test_a_foreground_crop_that_finds_nothing(tmp_path):
    steps = [LOAD, mt.CropForegroundd(KEYS, "label")]
    assert 0 in assert_refused("empty-foreground", steps, organ_case(tmp_path, ()), "'label'")["image"].shape


def test_a_picture_with_a_label_that_has_its_rows_first(tmp_path):
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    case = {"image": tmp_path / "image.png", "label": tmp_path / "label.npy"}
    Image.fromarray(pixels).save(case["image"])
    np.save(case["label"], pixels)
    tifffile.imwrite(tiff := tmp_path / "label.tif", pixels)
    assert_refused("transposed-picture", [mt.LoadImaged(KEYS)], case, "reverse_indexing=False")
    assert_refused("transposed-picture", [mt.LoadImaged("image"), ours.ToVolumed("label")], case | {"label": tiff})
    assert_quiet([mt.LoadImaged("image", reverse_indexing=False), mt.LoadImaged("label")], case)
    assert_quiet([mt.LoadImaged(KEYS)], case | {"label": case["image"]})
