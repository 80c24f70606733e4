"""Our export beside nnU-Net's own."""

import pickle
from importlib.metadata import version

import numpy as np
import pytest
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape as convert
from scipy.ndimage import gaussian_filter

from benchmarks.nnunet_data import export_of
from monai_fgbg.nnunet.export import managers_for_export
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
    "torch": ((41, 50, 37), (0.8, 0.7, 0.7), WITH_TORCH),
    "torch, thick": ((8, 50, 37), (5, 0.7, 0.7), WITH_TORCH),
}


def both(about, dtype, shape, spacing, changes):
    plans, configuration, properties = export_of(shape, spacing, 3, **changes)
    logits = 20 * gaussian_filter(np.random.default_rng(0).standard_normal((4, 20, 24, 18)), (0, 2, 2, 2))
    logits = (logits + 9 * (about is CLASSES)).astype(dtype)
    theirs = convert(logits, plans, configuration, plans.get_label_manager(about), properties)
    plans, configuration = pickle.loads(pickle.dumps(managers_for_export(plans, configuration, about)))
    return convert(torch.from_numpy(logits), plans, configuration, plans.get_label_manager(about), properties), theirs


@pytest.mark.parametrize("about", [CLASSES, REGIONS], ids=["classes", "regions"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("name", PLANS)
def test_the_labels_are_nnunets(name, dtype, about):
    if name == "torch, thick" and version("nnunetv2") == "2.6.2":
        pytest.skip("its own export raises a TypeError there")
    mine, theirs = both(about, dtype, *PLANS[name])
    assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape) and len(np.unique(theirs)) == 4
    assert (mine != theirs).sum() <= 2


def test_another_resampling_is_left_to_nnunet():
    with one_warning("nnU-Net's own export runs", "neither linear nor nearest"):
        np.testing.assert_array_equal(*both(CLASSES, np.float32, (41, 50, 37), (1, 1, 1), options(order=3)))


def test_another_label_manager_is_left_to_nnunet(monkeypatch):
    name = "nnunetv2.utilities.label_handling.label_handling.LabelManager.convert_logits_to_segmentation"
    monkeypatch.setattr(name, lambda _, logits: logits.argmin(0))
    with one_warning("nnU-Net's own export runs", "label manager"):
        np.testing.assert_array_equal(*both(CLASSES, np.float32, *PLANS["larger"]))
