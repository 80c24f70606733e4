"""An accelerated chain of post-processing gives MONAI's labels, metadata and trace, without scores of the full size."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset, MetaTensor, set_track_meta
from monai.engines import SupervisedEvaluator
from scipy.ndimage import uniform_filter

import monai_fgbg as ours
from monai_fgbg._core.compiled import is_on_plain_torch
from monai_fgbg.arrays import volumes, whole
from tests.helpers import KEYS, assert_same, needs_cuda, unless_old_monai
from tests.helpers.scans import AFFINES, assert_folded, not_folded, write_case

pytestmark = pytest.mark.usefixtures("folds_small_cases")
MODES = "bilinear", "nearest"


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    monkeypatch.setattr(volumes, "SLAB_VALUES", {"cpu": 3000, "cuda": 20000})


def spacing(**options):
    return mt.Spacingd(KEYS, (4.1, 2.3, 2), mode=MODES, **options)


FRONTS = {
    "spleen": lambda: [mt.CropForegroundd(KEYS, "label"), mt.Orientationd(KEYS, "RAS"), spacing()],
    "crop last": lambda: [spacing(), mt.Orientationd(KEYS, "ILP"), mt.CenterSpatialCropd(KEYS, (9, 30, 8))],
    "ties": lambda: [mt.Spacingd(KEYS, (1.5, 6, 2), mode=MODES), mt.DivisiblePadd(KEYS, 8)],
    "zeros": lambda: [spacing(padding_mode="zeros", align_corners=True, diagonal=True)],
    "resized": lambda: [mt.Resized(KEYS, (12, 30, 9), mode=("trilinear", "nearest")), mt.Rotate90d(KEYS, 1, (0, 2))],
    "area": lambda: [mt.Flipd(KEYS, 1), mt.Resized(KEYS, (12, 30, 9), mode=("area", "nearest"))],
    "twice": lambda: [spacing(), mt.Lambdad("image", abs), mt.Resized(KEYS, (8, 8, 8), mode=("trilinear", "nearest"))],
    "moves": lambda: [mt.ResizeWithPadOrCropd(KEYS, (12, 31, 20)), mt.RandFlipd(KEYS, 1), mt.RandRotate90d(KEYS, 1)],
}


def prepared(folder, front="spleen", grid="sagittal", classes=4, dtype=torch.float32, accelerated=False):
    """A chain and what it makes of a case, with scores that have regions of one class and noise."""
    steps = FRONTS[front]() if isinstance(front, str) else front
    chain = mt.Compose([mt.LoadImaged(KEYS, ensure_channel_first=True), *steps])
    chain = ours.accelerate(chain) if accelerated else chain
    case = chain.set_random_state(0)(write_case(folder, grid))
    return chain, case | {"pred": scores_like(case["image"], classes).to(dtype)}


def scores_like(image, classes):
    noise = np.random.default_rng(0).standard_normal((classes, *image.shape[1:]), "f4")
    return MetaTensor(torch.from_numpy(30 * uniform_filter(noise, (1, *[5] * (image.ndim - 1))) + 0.1 * noise))


def invert(chain, nearest=False, **options):
    return mt.Invertd("pred", chain, "image", nearest_interp=nearest, **options)


def compare(steps, case, rounding=0.0, ties=0.0, folded=True):
    fast = ours.accelerate(steps)
    found, expected = fast(copy.deepcopy(case)), mt.Compose(steps)(copy.deepcopy(case))
    if folded:
        assert_folded(fast)
    if ties:
        assert found["pred"].shape == expected["pred"].shape
        assert (found["pred"].as_tensor() != expected["pred"].as_tensor()).float().mean() <= ties
        found["pred"].as_tensor().copy_(expected["pred"].as_tensor())
    assert_same(found, expected, rounding=rounding)
    return fast


SOFTMAX, SIGMOID = mt.Activationsd("pred", softmax=True), mt.Activationsd("pred", sigmoid=True)
ARGMAX, ONE_HOT = mt.AsDiscreted("pred", argmax=True), mt.AsDiscreted("pred", argmax=True, to_onehot=4)
THRESHOLD = mt.AsDiscreted("pred", threshold=0.5)


@pytest.mark.parametrize("nearest", [False, True], ids=["linear", "nearest"])
@pytest.mark.parametrize("front", FRONTS)
def test_each_front(front, nearest, tmp_path):
    chain, case = prepared(tmp_path, front)
    compare([invert(chain, nearest), ARGMAX], case)
    compare([SOFTMAX, invert(chain, nearest), ARGMAX], case)
    compare([invert(chain, nearest)], case, rounding=0 if nearest else 3e-5)


@pytest.mark.parametrize("grid", AFFINES)
def test_ties_of_nearest_neighbor_fall_as_in_monai(grid, tmp_path):
    chain, case = prepared(tmp_path, "ties", grid)
    compare([ARGMAX, invert(chain, True)], case)


ORDERS = {
    "bundle": lambda inverse: [mt.EnsureTyped("pred"), SOFTMAX, inverse, mt.EnsureTyped("pred"), ARGMAX],
    "softmax late": lambda inverse: [inverse, SOFTMAX, ONE_HOT],
    "sigmoid and argmax": lambda inverse: [inverse, SIGMOID, mt.AsDiscreted("pred", argmax=True, dtype=torch.uint8)],
    "threshold": lambda inverse: [SIGMOID, inverse, THRESHOLD],
    "discrete first": lambda inverse: [SOFTMAX, ONE_HOT, inverse, THRESHOLD],
    "rounding": lambda inverse: [SIGMOID, inverse, mt.AsDiscreted("pred", rounding="torchrounding")],
    "a label too": lambda inverse: [mt.AsDiscreted(["pred", "label"], argmax=(True, False), to_onehot=5)],
    "components": lambda inverse: [inverse, ARGMAX, mt.KeepLargestConnectedComponentd("pred")],
}


@pytest.mark.parametrize("front", ["spleen", "crop last"])
@pytest.mark.parametrize("order", ORDERS)
def test_each_order_of_steps(order, front, tmp_path):
    chain, case = prepared(tmp_path, front)
    compare(ORDERS[order](invert(chain)), case, ties=1e-4)


@pytest.mark.parametrize("activation", [SOFTMAX, SIGMOID], ids=["softmax", "sigmoid"])
def test_probabilities_that_are_kept(activation, tmp_path):
    chain, case = prepared(tmp_path)
    for steps in ([activation], [activation, invert(chain)]):
        compare(steps, case, rounding=3e-5)
    chain, case = prepared(tmp_path, "ties")  # it crops nothing away, for which MONAI's result would be wrong
    compare([invert(chain), activation], case, rounding=3e-5)
    compare([invert(chain), activation, THRESHOLD], case, ties=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("front", ["spleen", "moves"])
def test_other_dtypes(front, dtype, tmp_path):
    chain, case = prepared(tmp_path, front, dtype=dtype)
    for steps in ([SOFTMAX, invert(chain), ARGMAX], [invert(chain), ARGMAX], [SIGMOID, invert(chain, True), THRESHOLD]):
        fast = ours.accelerate(steps)
        found, expected = fast(copy.deepcopy(case))["pred"], mt.Compose(steps)(copy.deepcopy(case))["pred"]
        assert_same(found, expected)
        assert not not_folded(fast)


def test_more_than_255_classes(tmp_path):
    chain, case = prepared(tmp_path, classes=300)
    compare([invert(chain), ARGMAX], case)
    compare([mt.AsDiscreted("pred", argmax=True, to_onehot=300)], case)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_scores_that_are_not_finite(value, tmp_path):
    chain, case = prepared(tmp_path, [mt.Resized(KEYS, (10, 12, 8), mode=("trilinear", "nearest"))])
    case["pred"][2, 3:5, 4, 3:6] = case["pred"][3, 4, 4, 4] = case["pred"][:, 7, 7, 5] = value
    inverse = invert(chain)
    for steps in ([], [SOFTMAX], [inverse], [inverse, SOFTMAX], [SOFTMAX, inverse]):
        compare([*steps, ARGMAX], case)


@pytest.mark.parametrize("nearest", [False, True], ids=["linear", "nearest"])
def test_two_dimensions(nearest):
    chain = mt.Compose([mt.CenterSpatialCropd("image", 50), mt.Spacingd("image", (2, 0.7)), mt.Rotate90d("image")])
    case = chain({"image": MetaTensor(torch.rand(1, 60, 71))})
    compare([SOFTMAX, invert(chain, nearest), ARGMAX], case | {"pred": scores_like(case["image"], 3)})


@pytest.mark.slow
@pytest.mark.parametrize("front", ["spleen", "moves"])
def test_a_trace_that_an_accelerated_chain_has_written(front, tmp_path):
    (fast, case), (plain, same) = prepared(tmp_path, front, accelerated=True), prepared(tmp_path, front)
    expected = mt.Compose([invert(plain), ARGMAX])(same)["pred"]
    for chain in (fast, fast._users_chain):
        post = ours.accelerate([invert(chain), ARGMAX])
        found = post(copy.deepcopy(case))["pred"]
        assert torch.equal(found, expected) and torch.allclose(found.affine, expected.affine) and not not_folded(post)


def test_a_record_that_we_do_not_know_is_undone_by_monai_and_reported(tmp_path):
    chain, case = prepared(tmp_path, [spacing(), mt.Affined(KEYS, (0.2, 0, 0), mode=MODES), mt.Flipd(KEYS, 0)])
    (line,) = not_folded(compare([invert(chain), ARGMAX], case, ties=1e-4, folded=False))
    assert "MONAI undid Affined" in line


@unless_old_monai("does not invert it")
def test_a_normalization_is_undone_before_the_scores_grow(tmp_path, monkeypatch):
    chain, case = prepared(tmp_path, [spacing(), mt.NormalizeIntensityd("image")])
    sizes = watch_results(monkeypatch)
    compare([invert(chain), ARGMAX], case, ties=1e-4)
    assert (4, 21, 26, 17) not in sizes
    ours.accelerate([invert(chain)])(case)
    assert (4, 21, 26, 17) in sizes


def watch_results(monkeypatch):
    """The shapes of the tensors that are made, apart from those of the comparison with MONAI."""
    sizes, new_tensor = [], volumes.new_tensor

    def watched(shape, *more, **options):
        sizes.extend([] if is_on_plain_torch() else [shape])
        return new_tensor(shape, *more, **options)

    monkeypatch.setattr(volumes, "new_tensor", watched)
    return sizes


@pytest.mark.parametrize("nearest", [False, True], ids=["linear", "nearest"])
def test_only_the_labels_are_made_at_the_original_size(nearest, tmp_path, monkeypatch):
    chain, case = prepared(tmp_path)
    sizes = watch_results(monkeypatch)
    ours.accelerate(ORDERS["bundle"](invert(chain, nearest)))(case)
    assert sizes == [(1, 21, 26, 17)]


def test_several_keys_with_options_of_their_own(tmp_path):
    chain, case = prepared(tmp_path)
    options = {"nearest_interp": (True, False, True), "post_func": (None, None, lambda label: label + 1)}
    step = mt.Invertd(["pred", "image", "label"], chain, ["image", "image", "label"], device="cpu", **options)
    compare([SOFTMAX, step, ARGMAX], case, rounding=1e-4)


def test_the_scores_and_the_trace_that_were_given_stay_as_they_are(tmp_path):
    chain, case = prepared(tmp_path)
    before = copy.deepcopy(case)
    ours.accelerate(ORDERS["bundle"](invert(chain)))(case)
    assert_same(case, before)


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("wrap", [MetaTensor, torch.as_tensor])
@pytest.mark.parametrize(
    "steps",
    [
        [mt.AsDiscrete(argmax=True, to_onehot=4)],
        [mt.Activations(sigmoid=True), mt.AsDiscrete(threshold=0.5)],
        [mt.Activations(softmax=True), mt.AsDiscrete(argmax=True), mt.AsDiscrete(to_onehot=6)],
        [mt.AsDiscrete(argmax=True, to_onehot=4, threshold=0.5, dtype=torch.uint8)],
        [mt.AsDiscrete(argmax=True, to_onehot=4, threshold=0)],
        [mt.Activations(softmax=True)],
    ],
)
def test_the_array_forms(steps, wrap, tracked):
    scores, fast = wrap(torch.randn(4, 9, 20, 30, generator=torch.manual_seed(0))), ours.accelerate(steps)
    set_track_meta(tracked)
    for data in (scores, [scores, scores]):
        assert_same(fast(data), mt.Compose(steps)(data))
    assert {(line.status, line.is_folded) for line in fast.report.lines} == {("folded", True)}


def test_a_label_that_is_no_class_is_refused():
    with pytest.raises(ValueError, match="to_onehot=2 has no class for the label value 2"):
        ours.accelerate([mt.AsDiscrete(to_onehot=2)])(torch.full((1, 4, 4, 4), 2.0))


@pytest.mark.parametrize("step", [SOFTMAX, ARGMAX, THRESHOLD, mt.FillHolesd("label")])
def test_a_result_has_metadata_of_its_own(step, tmp_path):
    _, case = prepared(tmp_path)
    before, (key,) = copy.deepcopy(case), step.keys
    result = ours.accelerate([SOFTMAX, mt.Flipd("label"), step])(case)[key]
    result.meta["new"] = 1
    result.applied_operations.append({})
    result.affine[0, 0] += 1
    assert_same(case, before)


def test_rare_dtypes_of_an_argmax():
    scores = torch.full((3, 4, 5, 6), 1 << 24)
    scores[2] += 1
    assert ours.accelerate([mt.AsDiscrete(argmax=True)])(scores).unique().tolist() == [2]
    for options in ({"argmax": True}, {"threshold": 0.5}):
        compare([mt.AsDiscreted("pred", dtype=None, **options)], {"pred": scores.float()})


@pytest.mark.parametrize("smallest", [0, 1 << 17], ids=["folded", "small"])
def test_threads_share_an_invertd(smallest, tmp_path, monkeypatch):
    chain, case = prepared(tmp_path)
    monkeypatch.setattr(whole, "SMALLEST", smallest)
    fast = ours.accelerate([invert(chain, True), ARGMAX])
    expected = fast(case)["pred"]
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(found["pred"], expected) for found in pool.map(fast, copy.deepcopy([case]) * 24))
    assert not any(step.allow_missing_keys for step in chain.transforms)


def test_post_processing_folds_after_a_plain_function(tmp_path):
    chain, case = prepared(tmp_path)
    fast = compare([dict, SOFTMAX, invert(chain), ARGMAX, mt.FillHolesd("pred")], case, ties=1e-4, folded=False)
    assert [line.is_folded for line in fast.report.lines if not line.is_added] == [False, True, True, True, True]


def test_without_numba(tmp_path, monkeypatch):
    chain, case = prepared(tmp_path)
    monkeypatch.setitem(sys.modules, "numba", None)
    for nearest in (False, True):
        compare([SOFTMAX, invert(chain, nearest), ARGMAX], case, ties=1e-4)


@pytest.mark.parametrize("wrong", [lambda scores: scores[None], lambda scores: scores[:, 1:], lambda scores: scores[0]])
def test_scores_that_do_not_fit_the_trace_are_refused(wrong, tmp_path):
    chain, case = prepared(tmp_path)
    with pytest.raises(ValueError, match=r"image\.nii\.gz on 'pred', because that trace ends at the spatial shape"):
        ours.accelerate([invert(chain), ARGMAX])(case | {"pred": wrong(case["pred"])})


def test_coarser_scores_are_right_after_a_resize(tmp_path):
    chain, case = prepared(tmp_path, "area")
    compare([invert(chain), ARGMAX], case | {"pred": case["pred"][:, ::2, ::2]})


def test_as_the_postprocessing_of_an_engine_from_a_bundle(tmp_path):
    chain, _ = prepared(tmp_path)
    network = torch.nn.Conv3d(1, 3, 3, padding=1)

    def saved(target, folder):
        steps = [SOFTMAX, invert(chain), ARGMAX, mt.SaveImaged("pred", output_dir=folder, separate_folder=False)]
        argument = "transforms" if target == "Compose" else "chain"
        parser = ConfigParser({"post": {"_target_": target, argument: "$steps"}}, globals={})
        parser.globals["steps"] = steps
        post, loader = parser.get_parsed_content("post"), DataLoader(Dataset([write_case(tmp_path, "sagittal")], chain))
        SupervisedEvaluator("cpu", loader, network, postprocessing=post).run()
        return post, nibabel.load(folder / "image_trans.nii.gz")

    (fast, found), (_, expected) = (
        saved("monai_fgbg.accelerate", tmp_path / "ours"),
        saved("Compose", tmp_path / "theirs"),
    )
    assert np.array_equal(found.affine, expected.affine) and np.mean(found.get_fdata() != expected.get_fdata()) < 1e-3
    assert "Invertd" in fast._log.seconds and not not_folded(fast)


@needs_cuda
@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("nearest", [False, True], ids=["linear", "nearest"])
def test_scores_on_a_gpu(nearest, device, tmp_path):
    chain, case = prepared(tmp_path, "crop last")
    expected = mt.Compose([SOFTMAX, invert(chain, nearest), ARGMAX])(copy.deepcopy(case))["pred"]
    fast = ours.accelerate([SOFTMAX, invert(chain, nearest, device=device), ARGMAX])
    found = fast(case | {"pred": case["pred"].cuda()})["pred"]
    assert found.is_cuda == (device is None) and not not_folded(fast)
    assert (found.cpu() != expected).float().mean() < 1e-3 and torch.equal(found.affine, expected.affine)
