"""Our export beside nnU-Net's own."""

from importlib.metadata import version

import blosc2
import nibabel
import numpy as np
import pytest
import torch
from nnunetv2.inference import export_prediction
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy.ndimage import gaussian_filter

from benchmarks.nnunet_data import export_of
from monai_fgbg.nnunet import export
from monai_fgbg.nnunet.stand_ins import EXPORT, slow_paths, standing_in
from tests.helpers import one_warning

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::monai_fgbg.FgBgWarning")]

CLASSES = {"labels": {"background": 0, "a": 1, "b": 2, "c": 3}}
REGIONS = {
    "labels": {"background": 0, "all": [1, 2, 3], "ab": [2, 3], "b": [2], "c": 3},
    "regions_class_order": [1, 3, 2, 3],
}
WITH_TORCH = {"resampling_fn_probabilities": "resample_torch_fornnunet", "resampling_fn_probabilities_kwargs": {}}


def options(**given):
    return {"resampling_fn_probabilities_kwargs": {"order": 1, "order_z": 0, "force_separate_z": None} | given}


PLANS = {
    "larger": ((41, 50, 37), (0.8, 0.7, 0.7), {}),
    "twice as large": ((40, 48, 36), (0.75, 0.75, 0.75), {}),
    "smaller": ((11, 17, 30), (2, 2, 1), {}),
    "same": ((20, 24, 18), (1.5, 1.5, 1.5), {}),
    "thick scan": ((8, 50, 37), (5, 0.7, 0.7), {}),
    "thick plans": ((50, 50, 37), (1, 1, 1), {"spacing": [5, 1, 1]}),
    "thick, transposed": ((41, 10, 37), (0.7, 0.7, 5), {"order": (1, 2, 0)}),
    "thick, blended": ((8, 50, 37), (5, 0.7, 0.7), options(order_z=1)),
    "nearest": ((41, 50, 37), (0.8, 0.7, 0.7), options(order=0)),
    "2d": ((20, 50, 37), (2, 0.7, 0.7), {"spacing": [1.5, 1.5]}),
    "no resampling": ((20, 24, 18), (1, 1, 1), WITH_TORCH | {"resampling_fn_probabilities": "no_resampling_hack"}),
    "torch": ((41, 50, 37), (0.8, 0.7, 0.7), WITH_TORCH),
    "torch, thick": ((8, 50, 37), (5, 0.7, 0.7), WITH_TORCH),
}


@pytest.fixture(autouse=True)
def as_for_a_large_scan(monkeypatch):
    monkeypatch.setattr(export, "_FEW_LOGITS", 0)


def logits_for(about, dtype=np.float16):
    logits = 20 * gaussian_filter(np.random.default_rng(0).standard_normal((4, 20, 24, 18)), (0, 2, 2, 2))
    return (logits + 9 * (about is CLASSES)).astype(dtype)


def both(about, dtype, shape, spacing, changes, manager=None):
    plans, configuration, properties = export_of(shape, spacing, 3, **changes)
    given = plans, configuration, manager or plans.get_label_manager(about), properties
    theirs = export_prediction.convert_predicted_logits_to_segmentation_with_correct_shape(
        logits_for(about, dtype), *given
    )
    with standing_in([EXPORT]):
        convert = export_prediction.convert_predicted_logits_to_segmentation_with_correct_shape
        return convert(torch.from_numpy(logits_for(about, dtype)), *given), theirs


def skip_what_nnunet_cannot(name):
    if name == "torch, thick" and version("nnunetv2") == "2.6.2":
        pytest.skip("its own export raises a TypeError there")


@pytest.mark.parametrize("about", [CLASSES, REGIONS], ids=["classes", "regions"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("name", PLANS)
def test_the_labels_are_nnunets(name, dtype, about):
    skip_what_nnunet_cannot(name)
    mine, theirs = both(about, dtype, *PLANS[name])
    assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape) and len(np.unique(theirs)) == 4
    assert (mine != theirs).sum() <= 2


@pytest.mark.parametrize(("about", "margin"), [(CLASSES, 0), (CLASSES, 3), (REGIONS, 3)])
@pytest.mark.parametrize("name", [name for name in PLANS if name != "thick, blended"])
def test_the_probabilities_are_nnunets(tmp_path, name, about, margin):
    skip_what_nnunet_cannot(name)
    shape, spacing, changes = PLANS[name]
    plans, configuration, properties = export_of(shape, spacing, margin, **changes)
    given = logits_for(about), properties, configuration, plans, about | {"file_ending": ".nii.gz"}
    export_prediction.export_prediction_from_logits(*given, f"{tmp_path}/theirs", True)
    with standing_in([EXPORT]):
        export_prediction.export_prediction_from_logits(*given, f"{tmp_path}/ours", True)
    ours, theirs = (np.load(tmp_path / f"{who}.npz")["probabilities"] for who in ("ours", "theirs"))
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(ours, theirs, 0, 3e-7)  # torch rounds the ends of its threads' shares otherwise
    np.testing.assert_array_equal(*(nibabel.load(tmp_path / f"{who}.nii.gz").dataobj for who in ("ours", "theirs")))


def test_the_labels_for_the_next_stage_are_nnunets(tmp_path):
    plans, configuration, properties = export_of((1, 1, 1), (1, 1, 1))
    given, rest = (logits_for(CLASSES), (41, 50, 37)), (plans, configuration, properties, CLASSES)
    export_prediction.resample_and_save(*given, f"{tmp_path}/theirs", *rest)
    with standing_in([EXPORT]):
        export_prediction.resample_and_save(*given, f"{tmp_path}/ours", *rest)
    ours, theirs = (blosc2.open(f"{tmp_path}/{who}.b2nd", mode="r")[:] for who in ("ours", "theirs"))
    assert ours.dtype == theirs.dtype and (ours != theirs).sum() <= 2


def test_another_resampling_is_left_to_nnunet():
    with one_warning("nnU-Net's own export runs", "neither linear nor nearest"):
        np.testing.assert_array_equal(*both(CLASSES, np.float32, (41, 50, 37), (1, 1, 1), options(order=3)))


def without_large_tumors(manager, probabilities, usual=LabelManager.convert_probabilities_to_segmentation):
    """A rule that no trial on a few voxels would show."""
    labels = usual(manager, probabilities)
    return labels * (labels != 3) if (labels == 3).sum() > 2000 else labels


def test_another_label_manager_is_left_to_nnunet():
    kind = type("Mine", (LabelManager,), {"convert_probabilities_to_segmentation": without_large_tumors})
    with one_warning("nnU-Net's own export runs", "label manager is a Mine"):
        ours, theirs = both(CLASSES, np.float32, *PLANS["larger"], kind(CLASSES["labels"], None))
    assert np.array_equal(ours, theirs) and 3 not in ours


def test_an_edited_label_manager_is_left_to_nnunet(monkeypatch):
    monkeypatch.setattr(LabelManager, "convert_probabilities_to_segmentation", without_large_tumors)
    ours, theirs = both(CLASSES, np.float32, *PLANS["larger"])
    assert np.array_equal(ours, theirs) and 3 not in ours and "LabelManager" in slow_paths([EXPORT])[0]


def test_an_edited_export_is_left_to_nnunet(monkeypatch):
    def biased(logits, _, configuration, manager, properties):
        spacings = configuration.spacing, properties["spacing"]
        logits = configuration.resampling_fn_probabilities(logits, (41, 50, 37), *spacings)
        logits[2] += 100
        return manager.convert_logits_to_segmentation(logits)

    monkeypatch.setattr(export_prediction, "convert_predicted_logits_to_segmentation_with_correct_shape", biased)
    assert (both(CLASSES, np.float32, *PLANS["larger"])[0] == 2).all()
    assert "own export runs" in slow_paths([EXPORT])[0]
