"""What MONAI's metrics get wrong in silence is refused or corrected, and what users do on purpose runs."""

import monai.metrics
import numpy as np
import pytest
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate

import monai_fgbg as ours
from tests.helpers import AFFINE, needs_cuda, refused, warnings_are
from tests.helpers.labels import METRICS, metric_of, one_hot

pytestmark = pytest.mark.filterwarnings("ignore:the (ground truth|prediction) of class", "ignore::FutureWarning")

MAPS = torch.from_numpy(np.random.default_rng(0).integers(0, 5, (2, 2, 1, 7, 8, 9))).float()
ONE_HOT = torch.from_numpy(np.moveaxis(one_hot(MAPS[:, :, 0].numpy(), 5), 0, 2)).float()
each_metric = pytest.mark.parametrize("name", METRICS)
each_distance = pytest.mark.parametrize("name", METRICS[1:])
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def assert_equal(found, expected):
    torch.testing.assert_close(torch.as_tensor(found).cpu(), torch.as_tensor(expected), equal_nan=True)


def loaded(batch, *affines, is_from_file=True):
    """A batch as from a DataLoader, with one affine for each sample or for all."""
    samples = []
    for number, (sample, affine) in enumerate(zip(batch, affines * 2)):
        meta = {"original_affine": torch.eye(4), "filename_or_obj": f"case{number}.nii"} if is_from_file else {}
        samples.append(MetaTensor(sample, torch.tensor(affine), meta))
    return list_data_collate(samples)


@each_device
@each_metric
def test_maps_without_a_number_of_classes(name, device):
    with refused("unscored-classes", "has class 4", "only class 1", "num_classes"):
        metric_of(ours, name, 2)(*MAPS.to(device))
    found = metric_of(ours, name, 2, allow="unscored-classes")(*MAPS.to(device))
    assert_equal(found, metric_of(monai.metrics, name, 2)(*MAPS))


@each_device
@pytest.mark.parametrize("count", [3, 4])
@each_metric
def test_too_few_classes(name, count, device):
    with refused("unscored-classes", "has class 4", f"below {count}"):
        metric_of(ours, name, count, num_classes=count)(*MAPS.to(device))
    found = metric_of(ours, name, count, num_classes=count, allow="unscored-classes")(*MAPS.to(device))
    assert_equal(found, metric_of(monai.metrics, name, count)(*ONE_HOT[:, :, :count]))


@each_metric
def test_a_map_beside_a_one_hot_label_has_all_its_classes_scored(name):
    assert_equal(metric_of(ours, name, 5)(MAPS[0], ONE_HOT[1]), metric_of(monai.metrics, name, 5)(*ONE_HOT))


@each_device
@pytest.mark.parametrize(("value", "dtype"), [(255, torch.uint8), (-1, torch.int8)])
@each_metric
def test_voxels_that_are_not_annotated_belong_to_no_class(name, value, dtype, device):
    label, channels = MAPS[1].to(dtype, copy=True), ONE_HOT[1].clone()
    label[..., :2], channels[..., :2] = value, 0
    found = metric_of(ours, name, 5, num_classes=5)(MAPS[0].to(device), label.to(device))
    assert_equal(found, metric_of(monai.metrics, name, 5)(ONE_HOT[0], channels))


@each_metric
def test_a_mask_of_0_and_255_is_not_taken_for_empty(name):
    with refused("unscored-classes", "label has class 255"):
        metric_of(ours, name, 2)(MAPS[0] > 2, (MAPS[1] > 2) * 255)


@each_device
@pytest.mark.parametrize(
    "prediction",
    [
        ONE_HOT[0] * 9.5 - 4.25,
        (ONE_HOT[0] * 9).softmax(1),
        (ONE_HOT[0] * 9 - 4).long(),
        ONE_HOT[0, :, 1:2] * 0.8 + 0.1,
        MAPS[0].where(MAPS[0] < 4, torch.nan),
    ],
    ids=["logits", "probabilities", "whole logits", "one probability", "NaN"],
)
@each_metric
def test_scores_that_are_not_labels(name, prediction, device):
    with refused("not-discrete", "The prediction has the value", "AsDiscrete"):
        metric_of(ours, name, 5)(prediction.to(device), ONE_HOT[1].to(device))
    if prediction.shape[1] > 1:
        found = metric_of(ours, name, 5, allow="not-discrete")(prediction.to(device), ONE_HOT[1].to(device))
        assert_equal(found, metric_of(monai.metrics, name, 5)(prediction, ONE_HOT[1]))


@pytest.mark.parametrize(
    "label", [MAPS[1] * 0.99998, ONE_HOT[1] * 255, ONE_HOT[1] * 9.5 - 4], ids=["scaled", "255", "logits"]
)
@each_metric
def test_labels_that_are_not_discrete(name, label):
    with refused("not-discrete", "label of case0.nii"):
        metric_of(ours, name, 5, num_classes=5)(MAPS[0], loaded(label, np.eye(4)))


@each_distance
def test_voxels_of_another_size_need_a_spacing(name):
    label = loaded(ONE_HOT[1], AFFINE, np.diag([0.5, 1, 4, 1]))
    theirs, metric = metric_of(monai.metrics, name, 5), metric_of(ours, name, 5)
    with refused(None, "label of case0.nii", "[2.0, 1.5, 3.0]", 'spacing="affine"', "spacing=1"):
        metric(ONE_HOT[0], label)
    assert_equal(metric(ONE_HOT[0], label, spacing=1), theirs(*ONE_HOT))
    expected = theirs(*ONE_HOT, spacing=[(2, 1.5, 3), (0.5, 1, 4)])
    assert_equal(metric(ONE_HOT[0], label, spacing="affine"), expected)
    assert_equal(metric_of(ours, name, 5, spacing="affine")(list(ONE_HOT[0]), decollate_batch(label)), expected)


@each_distance
def test_a_picture_has_the_first_two_sizes_of_its_affine(name):
    prediction, label = ONE_HOT[..., 0]
    found = metric_of(ours, name, 5)(loaded(prediction, AFFINE), MetaTensor(label), spacing="affine")
    assert_equal(found, metric_of(monai.metrics, name, 5)(prediction, label, spacing=(2.0, 1.5)))


@each_distance
def test_no_spacing_is_needed_where_it_would_change_nothing(name):
    for affine, options in [(np.diag([-1, 1.0001, 1, 1]), {}), (AFFINE, {"distance_metric": "taxicab"})]:
        with warnings_are("error"):
            found = metric_of(ours, name, 5, **options)(*[loaded(each, affine) for each in ONE_HOT])
        assert_equal(found, metric_of(monai.metrics, name, 5, **options)(*ONE_HOT))


@pytest.mark.parametrize(
    ("label", "options", "phrase"),
    [
        (MetaTensor(ONE_HOT[1]), {"spacing": "affine"}, "neither the prediction nor the label"),
        (loaded(ONE_HOT[1], np.eye(4) + 0.3 * np.eye(4, k=1)), {"spacing": "affine"}, "sheared"),
        (ONE_HOT[1], {"spacing": "affine", "distance_metric": "taxicab"}, "count voxels"),
        (ONE_HOT[1], {"spacing": "mm"}, 'numbers or "affine"'),
        (ONE_HOT[1], {"spacing": (1, 0, 1)}, "positive"),
        (ONE_HOT[1], {"spacing": (1, 1)}, "same length"),
        (ONE_HOT[1], {"distance_metric": "cosine"}, "must be one of"),
        (ONE_HOT[1], {"percentile": 950}, "between 0 and 100"),
    ],
)
def test_arguments_that_give_no_distance(label, options, phrase):
    with pytest.raises(ValueError, match=phrase):
        ours.HausdorffDistanceMetric(**options)(ONE_HOT[0], label)


@each_metric
def test_misaligned_prediction(name):
    options = {} if name == "DiceMetric" else {"spacing": 1}
    flipped, nudged = AFFINE @ np.diag([-1, 1, 1, 1]), AFFINE + 0.2 * np.eye(4, k=3)
    label, expected = loaded(ONE_HOT[1], AFFINE), metric_of(monai.metrics, name, 5)(*ONE_HOT)
    for form in (lambda batch: batch, decollate_batch):
        with refused("misaligned-prediction", "prediction of case1.nii", "12 voxels", "Invertd"):
            metric_of(ours, name, 5, **options)(form(loaded(ONE_HOT[0], AFFINE, flipped)), label)
    assert_equal(
        metric_of(ours, name, 5, allow="misaligned-prediction", **options)(loaded(ONE_HOT[0], flipped), label), expected
    )
    for prediction in (
        loaded(ONE_HOT[0], nudged),
        loaded(ONE_HOT[0], flipped, is_from_file=False),
        MetaTensor(ONE_HOT[0]),
    ):
        assert_equal(metric_of(ours, name, 5, **options)(prediction, label), expected)


@pytest.mark.parametrize(
    "label",
    [ONE_HOT[1, :, :4], ONE_HOT[1, ..., :1], ONE_HOT[1, :1], MAPS[1, :, 0], list(ONE_HOT[1, :1])],
    ids=["channels", "a shape that broadcasts", "batch", "no channel axis", "a shorter list"],
)
@each_metric
def test_shapes_that_do_not_match(name, label):
    with pytest.raises(ValueError, match=r"shape|channels|samples|one-hot"):
        metric_of(ours, name, 5)(ONE_HOT[0], label)


@pytest.mark.parametrize("name", METRICS[1:3])
def test_the_mean_of_no_distance_is_nan(name):
    metric, empty = metric_of(ours, name, num_classes=3), torch.zeros(1, 1, 4, 4)
    metric(empty, empty)
    assert metric.aggregate().isnan().all() and metric.aggregate("sum") == 0
    metric(empty + 1, empty + 1)
    assert metric.aggregate() == 0
    assert_equal(metric.aggregate("mean_batch"), [0, np.nan])
    assert_equal(metric.aggregate("mean_channel"), [np.nan, 0])
