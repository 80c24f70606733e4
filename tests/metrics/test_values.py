"""Our metrics beside MONAI's, which get one-hot tensors where ours get label maps too."""

import inspect
import sys
import tracemalloc
from contextlib import nullcontext

import monai.handlers
import monai.metrics
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor

import monai_fgbg as ours
from monai_fgbg._core.compiled import on_plain_torch
from monai_fgbg.metrics import distances, overlaps
from tests.helpers import (
    IS_SIMULATED,
    OLD_MONAI,
    dress,
    layouts,
    needs_cuda,
    one_warning,
    seeds,
    shapes,
    unless_old_monai,
)
from tests.helpers.labels import METRICS, label_map, metric_of, one_hot

pytestmark = pytest.mark.filterwarnings(
    "ignore:the (ground truth|prediction) of class", "ignore::FutureWarning", "ignore:Using a non-tuple sequence"
)

norms = st.sampled_from(["euclidean", "euclidean", "chessboard", "taxicab"])
ignore_indices = st.none() if OLD_MONAI else st.sampled_from([None, None, 0, 2, 255])


@pytest.fixture(autouse=True)
def many_blocks_and_threads(monkeypatch):
    monkeypatch.setattr(overlaps, "_BLOCK_VOXELS", 200)
    monkeypatch.setattr(distances, "_VOXELS_PER_THREAD", 200)


def encoded(maps, classes=4):
    return torch.from_numpy(np.stack([one_hot(each, classes) for each in maps])).float()


def two_maps(shape=(12, 13, 11), seed=0, classes=4):
    return [np.stack([label_map(shape, seed + 2 * role + at, classes) for at in (0, 1)]) for role in (0, 1)]


@st.composite
def batches(draw):
    """The options for both sides, our prediction and label, and MONAI's."""
    classes, ignored = draw(st.sampled_from([3, 4, 6])), draw(ignore_indices)
    maps = two_maps(draw(shapes(2, 3, 12)), draw(seeds), classes)
    if ignored == 255:
        maps[1][:, :2] = 255
    theirs, given = [encoded(each, classes) for each in maps], []
    for labels, channels in zip(maps, theirs):
        array = channels.numpy() if draw(st.booleans()) else labels[:, None]
        array, layout = array.astype(draw(st.sampled_from(["u1", "f4"]))), draw(layouts)
        given.append([dress(sample, "torch", layout) for sample in array])
    options = {"include_background": draw(st.booleans())} | ({} if ignored is None else {"ignore_index": ignored})
    return classes, options, given if draw(st.booleans()) else list(map(torch.stack, given)), theirs


def assert_as_monai(name, batch, *arguments, call=None, **more):
    classes, options, given, theirs = batch
    found = getattr(ours, name)(*arguments, num_classes=classes, **options, **more)(*given, **call or {})
    expected = getattr(monai.metrics, name)(*arguments, **options, **more)(*theirs, **call or {})
    if OLD_MONAI and more.get("percentile"):  # it gives NaN for infinite distances
        expected = expected.where(~found.isinf(), torch.inf)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, equal_nan=True)


def any_spacing(batch, is_given):
    return {"spacing": (0.7, 2.5, 1.1)[: batch[3][0].ndim - 2]} if is_given else {}


@given(batches(), st.booleans())
def test_dice(batch, ignore_empty):
    assert_as_monai("DiceMetric", batch, ignore_empty=ignore_empty)


@settings(max_examples=25)
@given(batches(), norms, st.sampled_from([None, 0, 37.5, 95, 100]), st.booleans(), st.booleans())
def test_hausdorff_distance(batch, norm, percentile, directed, has_spacing):
    options = {"distance_metric": norm, "percentile": percentile, "directed": directed}
    assert_as_monai("HausdorffDistanceMetric", batch, call=any_spacing(batch, has_spacing), **options)


@settings(max_examples=25)
@given(batches(), norms, st.booleans(), st.booleans())
def test_surface_distance(batch, norm, symmetric, has_spacing):
    options = {"distance_metric": norm, "symmetric": symmetric}
    assert_as_monai("SurfaceDistanceMetric", batch, call=any_spacing(batch, has_spacing), **options)


@settings(max_examples=25)
@given(batches(), norms, st.booleans())
def test_surface_dice(batch, norm, has_spacing):
    thresholds = [1, 0.7, 0, 2.5, 2, 1.4][: batch[0] - (not batch[1]["include_background"])]
    assert_as_monai("SurfaceDiceMetric", batch, thresholds, call=any_spacing(batch, has_spacing), distance_metric=norm)


def fixed_batch(classes=4, **options):
    maps = two_maps(seed=3, classes=classes)
    given = [torch.from_numpy(np.asfortranarray(each[:, None])) for each in maps]
    return classes, options, given, [encoded(each, classes) for each in maps]


@pytest.mark.parametrize(
    ("name", "options", "context", "reason"),
    [
        ("SurfaceDiceMetric", {"class_thresholds": [1.2], "use_subvoxels": True}, nullcontext, "use_subvoxels"),
        ("HausdorffDistanceMetric", {}, on_plain_torch, "monai_fgbg[numba]"),
        pytest.param(
            "SurfaceDistanceMetric",
            {"per_component": True},
            nullcontext,
            "per_component",
            marks=unless_old_monai("lacks it"),
        ),
    ],
)
def test_what_runs_at_monais_speed_says_so(name, options, context, reason):
    with context(), pytest.warns(ours.FgBgWarning) as caught:
        assert_as_monai(name, fixed_batch(2), call={"spacing": (0.7, 2.5, 1.1)}, **options)
    assert sum(reason in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("include_background", [False, True])
@pytest.mark.parametrize("name", METRICS)
def test_one_channel_is_a_mask(name, include_background):
    masks = [(each > 1).contiguous() for each in fixed_batch()[2]]
    found, expected = (
        metric_of(each, name, 2, include_background=include_background)(*masks) for each in (ours, monai.metrics)
    )
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda prediction, label: (prediction * 255, label),
        lambda prediction, label: (prediction, label * 0.9 + 0.025),
        lambda prediction, label: (prediction.bfloat16(), label.double()),
        lambda prediction, label: (prediction.bool(), label.long()),
        lambda prediction, label: (prediction[:, 1:2], label[:, :2]),
        lambda prediction, label: (MetaTensor(prediction), label),
    ],
    ids=["marks of 255", "a soft label", "rare floats", "integers", "a mask and two channels", "metadata"],
)
def test_dice_of_other_input_that_monai_scores_rightly(change):
    pair = change(*fixed_batch()[3])
    found, expected = ours.DiceMetric()(*pair), monai.metrics.DiceMetric()(*pair)
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected, equal_nan=True)


@unless_old_monai("lacks per_component")
def test_dice_per_component():
    with pytest.warns(UserWarning) as caught:
        assert_as_monai("DiceMetric", (2, {}, *[fixed_batch(2)[3]] * 2), per_component=True)
    assert "per_component=True" in str(caught[0].message)


@pytest.mark.parametrize("reduction", list(monai.utils.MetricReduction))
@pytest.mark.parametrize("name", METRICS)
def test_buffers_and_reductions(name, reduction):
    random = np.random.default_rng(0)
    metrics = [metric_of(module, name, reduction=reduction, get_not_nans=True) for module in (ours, monai.metrics)]
    for classes in (4, 3):  # the last class is absent from the second batch
        pair = [encoded(random.integers(classes, size=(2, 9, 9))) for _ in range(2)]
        for metric in metrics:
            metric(*pair)
    found, expected = ([metric.get_buffer(), *metric.aggregate(), len(metric)] for metric in metrics)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("name", [*METRICS, "MeanDice"])
def test_signatures_are_monais_with_more_keywords(name):
    theirs = getattr(monai.handlers if name == "MeanDice" else monai.metrics, name)
    found, expected = (
        [
            (each.name, each.kind, callable(each.default) or each.default)
            for each in inspect.signature(kind).parameters.values()
        ]
        for kind in (getattr(ours, name), theirs)
    )
    assert found[: len(expected)] == expected and issubclass(getattr(ours, name), theirs)
    assert OLD_MONAI or {kind for _, kind, _ in found[len(expected) :]} == {inspect.Parameter.KEYWORD_ONLY}


def test_an_absent_class_is_warned_of_as_by_monai():
    with one_warning("the prediction of class 2 is all 0"):
        found = ours.HausdorffDistanceMetric(num_classes=3)(torch.tensor([[[[1, 1]]]]), torch.tensor([[[[1, 2]]]]))
    assert found.tolist() == [[1, np.inf]]


@pytest.mark.parametrize("name", METRICS)
def test_many_classes_in_maps_need_no_one_hot_tensor(name, monkeypatch):
    monkeypatch.undo()
    label = torch.arange(300).repeat_interleave(500).reshape(1, 1, 60, 50, 50).float()
    metric = metric_of(ours, name, 300, num_classes=300)
    metric(label[..., :1, :1], label[..., :1, :1])  # loads the kernels
    tracemalloc.start()
    found = metric(label, label)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.tolist() == [[float("Dice" in name)] * 299] and peak < 2 * label.nbytes


@needs_cuda
@given(batches())
def test_dice_on_a_gpu(batch):
    classes, options, given, theirs = batch
    on_gpu = [[sample.cuda() for sample in each] if isinstance(each, list) else each.cuda() for each in given]
    found = ours.DiceMetric(num_classes=classes, **options)(*on_gpu)
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), monai.metrics.DiceMetric(**options)(*theirs), equal_nan=True)


@needs_cuda
@pytest.mark.parametrize("form", [2, 3], ids=["maps", "one-hot"])
def test_dice_on_a_gpu_waits_for_it_once(form):
    pair = [each.cuda() for each in fixed_batch()[form]]
    torch.cuda.synchronize()
    assert synchronizations(lambda: ours.DiceMetric(num_classes=4)(*pair)) == 1


def synchronizations(work):
    if IS_SIMULATED:
        syncs = sys.modules["tests.devices.simulated"].syncs
        before = syncs.total()
        work()
        return syncs.total() - before
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


@needs_cuda
@pytest.mark.parametrize("form", [2, 3], ids=["maps", "one-hot"])
@pytest.mark.parametrize("name", METRICS[1:])
def test_distances_on_a_gpu(name, form):
    batch = fixed_batch()
    found = metric_of(ours, name, num_classes=4)(*[each.cuda() for each in batch[form]])
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), metric_of(ours, name)(*batch[3]), equal_nan=True)
