"""Perfect scores become the true labels, or the chain is refused."""

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_fgbg as ours
from tests.helpers import KEYS, assert_same, refused, unless_old_monai
from tests.helpers.rules import LOAD, MODES, assert_quiet, assert_refused, organ_case, organs, saved

pytestmark = pytest.mark.usefixtures("any_size")
SIGMOID, SOFTMAX = mt.Activationsd("pred", sigmoid=True), mt.Activationsd("pred", softmax=True)
THRESHOLD, ARGMAX = mt.AsDiscreted("pred", threshold=0.5), mt.AsDiscreted("pred", argmax=True)
FINER, TURN = mt.Spacingd(KEYS, (1, 1, 1.5), mode=MODES), mt.Orientationd(KEYS, "LIP")
TRUTH = torch.from_numpy(organs()[1])[None]


def predicted(steps, case, classes=(0, 1, 2, 3), accelerated=False):
    """A front, and what it makes of `case` with the logits of a perfect network."""
    front = (ours.accelerate if accelerated else mt.Compose)([LOAD, *steps])
    sample = front(case)
    label = torch.as_tensor(np.asarray(sample["label"]))
    return front, sample | {"pred": MetaTensor(torch.cat([20.0 * (label == value) - 10 for value in classes]))}


def invert(front, nearest=False, key="pred", **options):
    return mt.Invertd(key, front, "image", nearest_interp=nearest, **options)


def labels(steps, sample):
    return torch.as_tensor(np.asarray(assert_quiet(steps, sample)["pred"]))


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("options", [{}, {"nonzero": True, "channel_wise": True}])
def test_a_normalization_is_not_undone_on_scores(options, accelerated, tmp_path):
    steps, case = [TURN, mt.NormalizeIntensityd("image", **options)], organ_case(tmp_path)
    front, sample = predicted(steps, case, [2], accelerated)
    assert torch.equal(labels([SIGMOID, invert(front), THRESHOLD], sample), (TRUTH == 2).float())
    front, sample = predicted(steps, case, accelerated=accelerated)
    assert torch.equal(labels([SOFTMAX, ARGMAX, invert(front, True)], sample), TRUTH)
    assert torch.equal(labels([invert(front)], sample).argmax(0, True), TRUTH)


@unless_old_monai("does not invert it")
def test_a_key_that_may_hold_an_image(tmp_path):
    front, sample = predicted([TURN, mt.NormalizeIntensityd("image")], organ_case(tmp_path))
    sample["pred"] = sample["image"] + 0.1
    found = assert_refused("denormalized-scores", [invert(front)], sample, "Activationsd")
    assert_same(found, invert(front)(sample), rounding=1e-5)
    image = assert_quiet([invert(front, key="image")], sample)["image"]
    assert np.allclose(image[0], organs()[0], atol=1e-3)
    post = ours.accelerate([SIGMOID, invert(front)])
    post(sample)
    assert "corrected: it only moves scores and labels back" in str(post.report)


@pytest.mark.parametrize("nearest", [False, True])
@pytest.mark.parametrize(
    "crop", [mt.CropForegroundd(KEYS, "label"), mt.SpatialCropd(KEYS, None, None, (2, 3, 1), (22, 23, 19))]
)
def test_what_the_network_never_saw_is_background(crop, nearest, tmp_path):
    front, sample = predicted([crop, TURN], case := organ_case(tmp_path), [1, 2])
    expected = torch.cat([TRUTH == 1, TRUTH == 2]).float()
    assert torch.equal(labels([invert(front, nearest), SIGMOID, THRESHOLD], sample), expected)
    assert torch.equal(labels([invert(front, nearest), mt.AsDiscreted("pred", threshold=0)], sample), expected)
    front, sample = predicted([crop, TURN], case)
    assert torch.equal(labels([invert(front, nearest), SOFTMAX], sample)[:1].round(), (TRUTH == 0).float())


@pytest.mark.slow
def test_the_low_logit_of_what_was_never_seen_reaches_no_step_that_it_would_spoil(tmp_path):
    front, sample = predicted([mt.CropForegroundd(KEYS, "label")], organ_case(tmp_path), [1, 2])
    smooth, scale = mt.GaussianSmoothd("pred", 0.7), mt.ScaleIntensityd("pred")
    for steps in ([invert(front), smooth, THRESHOLD], [SIGMOID, invert(front), scale, THRESHOLD]):
        assert torch.equal(labels(steps, sample), mt.Compose(steps)(sample)["pred"])
    for steps in ([invert(front), smooth, SIGMOID, THRESHOLD], [invert(front), scale, THRESHOLD]):
        allowed = assert_refused("unseen-scores", steps, sample, type(steps[1]).__name__, "before Invertd")
        assert torch.equal(allowed["pred"], mt.Compose(steps)(sample)["pred"])


def test_an_argmax_of_one_copy_leaves_the_other_corrected(tmp_path):
    front, sample = predicted([mt.CropForegroundd(KEYS, "label")], organ_case(tmp_path), [1, 2])
    steps = [
        invert(front),
        mt.CopyItemsd("pred", names="copy"),
        mt.AsDiscreted("copy", argmax=True),
        SIGMOID,
        THRESHOLD,
    ]
    assert torch.equal(labels(steps, sample), torch.cat([TRUTH == 1, TRUTH == 2]).float())


def test_an_argmax_that_is_inverted_linearly(tmp_path):
    front, sample = predicted([FINER], organ_case(tmp_path))
    with refused("blended-argmax", "nearest_interp=True"):
        ours.accelerate([ARGMAX, invert(front)])
    with refused("blended-classes", "nearest_interp=True"):
        ours.accelerate([invert(front)])(sample | {"pred": sample["label"]})
    assert torch.equal(labels([ARGMAX, invert(front, True)], sample), TRUTH)


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("last", [[], [mt.ToTensord(KEYS)]], ids=["plain scores", "ToTensord"])
def test_scores_and_images_that_have_lost_their_trace(last, accelerated, tmp_path):
    steps = [mt.CropForegroundd(KEYS, "image"), TURN, FINER, *last]
    front, sample = predicted(steps, organ_case(tmp_path), accelerated=accelerated)
    sample["pred"] = sample["pred"].as_tensor()
    assert torch.equal(labels([invert(front, True), ARGMAX], sample), TRUTH)


def test_an_image_without_metadata(tmp_path):
    front, sample = predicted([TURN, mt.EnsureTyped(KEYS, track_meta=False)], organ_case(tmp_path))
    with refused("missing-trace", "no metadata"):
        ours.accelerate([invert(front)])(sample)


def test_a_key_that_was_made_after_the_spatial_steps(tmp_path):
    front, sample = predicted([TURN, mt.ConcatItemsd(KEYS, "both")], organ_case(tmp_path))
    with refused("steps-not-undone", "orig_keys='image'"):
        ours.accelerate([mt.Invertd("pred", front, "both")])
    assert torch.equal(labels([invert(front), ARGMAX], sample), TRUTH)


@pytest.mark.parametrize("shape", [(1, 3, 6, 7, 8), (1, 6, 7, 8), (2, 3, 6, 7, 8)])
def test_an_argmax_over_another_axis_than_the_classes(shape):
    assert_refused("class-axis", [mt.AsDiscrete(argmax=True)], torch.rand(shape), "decollate_batch")
    assert_refused("class-axis", [SOFTMAX], {"pred": torch.rand(shape)}, "a softmax")


def test_an_argmax_over_a_stated_axis():
    scores = torch.rand(1, 3, 6, 7, 8)
    assert torch.equal(assert_quiet([mt.AsDiscrete(argmax=True, dim=1)], scores), scores.argmax(1, True))


def test_cases_whose_files_have_one_name(tmp_path):
    cases = [saved(tmp_path / f"case_{at}", imaging=organs()[0] + at) for at in range(2)]

    def saving(folder, **options):
        save = mt.SaveImaged("imaging", output_dir=tmp_path / folder, print_log=False, **options)
        return ours.accelerate([mt.LoadImaged("imaging", ensure_channel_first=True), save])

    saving("out")(cases[0]), saving("out")(cases[0])
    with refused("overwritten-file", "case_0", "case_1", "data_root_dir"):
        saving("out")(cases[1])
    assert nibabel.load(tmp_path / "out/imaging/imaging_trans.nii.gz").get_fdata().min() == 0
    list(map(saving("apart", data_root_dir=tmp_path), cases))
    assert len(list(tmp_path.glob("apart/**/*.nii.gz"))) == 2


def test_resampling_as_it_is_saved(tmp_path):
    def steps(**options):
        save = mt.SaveImaged("label", output_dir=tmp_path, resample=True, separate_folder=False, **options)
        return [LOAD, mt.CropForegroundd(KEYS, "label"), save]

    assert_refused("smeared-border", steps(), case := organ_case(tmp_path), "padding_mode='zeros'")
    assert_quiet(steps(padding_mode="zeros"), case)
    assert np.array_equal(nibabel.load(tmp_path / "label_trans.nii.gz").get_fdata(), TRUTH[0])


@pytest.mark.slow
@pytest.mark.parametrize("style", ["regions", "whole body"])
def test_perfect_scores_for_the_real_ct(style, real_data, tmp_path):
    case = {key: real_data / f"abdomen_ct/{key}.nii.gz" for key in KEYS}
    truth, save = (
        nibabel.load(case["label"]).get_fdata(),
        mt.SaveImaged("pred", output_dir=tmp_path, separate_folder=False),
    )
    if style == "regions":
        front, sample = predicted([mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True)], case, [1, 5])
        steps, truth = [SIGMOID, invert(front), THRESHOLD], np.stack([truth == 1, truth == 5], -1)
    else:
        finer, classes = mt.Spacingd(KEYS, 1.5, mode=MODES), range(8)
        front, sample = predicted([TURN, finer, mt.NormalizeIntensityd("image", nonzero=True)], case, classes)
        steps, truth = [SOFTMAX, ARGMAX, invert(front, True)], np.where(truth < 8, truth, 0)
    ours.accelerate([*steps, save])(sample)
    assert np.array_equal(nibabel.load(tmp_path / "image_trans.nii.gz").get_fdata(), truth)
