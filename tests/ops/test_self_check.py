"""A fixed step is folded only while the installed MONAI still does what its op says."""

import copy

import monai.transforms as mt
import numpy as np
import pytest
from monai.data import NibabelReader, NibabelWriter

import monai_fgbg as ours
from monai_fgbg.compiler.fixed_steps import on_trial
from monai_fgbg.compiler.verify import example_difference, whole_trials
from tests.helpers import KEYS, assert_same, one_warning
from tests.helpers.scans import write_case

pytestmark = pytest.mark.usefixtures("folds_small_cases")
MODES = "bilinear", "nearest"
LEFT_TO_MONAI = {"pad by extremes", "fixed rotation", "fixed rotation, inverted", "one plane"}


@pytest.mark.filterwarnings("ignore::FutureWarning", "error::UserWarning")
@pytest.mark.parametrize("name", [name for name, _, _ in whole_trials()])
def test_each_example_is_folded_and_equals_monai(name):
    ((chain, kind),), chains = [trial[1:] for trial in whole_trials() if trial[0] == name], []
    assert example_difference(chain, kind, lambda steps: chains.append(on_trial(steps)) or chains[0]) is None
    (folding,) = chains
    is_folded = bool(folding._log.seconds) and not any(folding._log.of(step).fallbacks for step in folding.transforms)
    assert is_folded or name in LEFT_TO_MONAI


def plus_seven(call):
    return lambda *given, **options: call(*given, **options) + 7


CHANGES = {
    "normalization": (mt.NormalizeIntensity, "__call__", plus_seven, lambda: mt.NormalizeIntensityd("image")),
    "percentiles": (
        *(mt.ScaleIntensityRangePercentiles, "__call__", plus_seven),
        lambda: mt.ScaleIntensityRangePercentilesd("image", 1, 99, 0, 1),
    ),
    "range": (mt.ScaleIntensity, "__call__", plus_seven, lambda: mt.ScaleIntensityd("image")),
    "resampling": (mt.SpatialResample, "__call__", plus_seven, lambda: mt.Spacingd(KEYS, 2, mode=MODES)),
    "resizing": (mt.Resize, "__call__", plus_seven, lambda: mt.Resized("image", (9, 9, 9))),
    "pad": (mt.Pad, "__call__", plus_seven, lambda: mt.SpatialPadd(KEYS, 30)),
    "foreground": (
        mt.CropForegroundd,
        "__call__",
        lambda _: lambda _, data, **__: data,
        lambda: mt.CropForegroundd(KEYS, "label"),
    ),
    "threshold": (mt.AsDiscrete, "__call__", plus_seven, lambda: mt.AsDiscreted("image", threshold=3)),
    "softmax": (mt.Activations, "__call__", plus_seven, lambda: mt.Activationsd("image", softmax=True)),
    "holes": (mt.FillHoles, "__call__", plus_seven, lambda: mt.FillHolesd("label")),
    "reader": (NibabelReader, "_get_array_data", plus_seven, None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_step_runs_as_it_is(name, tmp_path, monkeypatch):
    owner, method, change, make = CHANGES[name]
    monkeypatch.setattr(owner, method, change(getattr(owner, method)))
    steps, case = (
        [mt.LoadImaged(KEYS, ensure_channel_first=True), *([make()] if make else [])],
        write_case(tmp_path, channels=2),
    )
    with one_warning(f"{type(steps[-1]).__name__} runs as it is", "the installed MONAI"):
        found = (fast := ours.accelerate(steps))(case)
    assert_same(found, mt.Compose(steps)(case))
    assert [line.is_folded for line in fast.report.lines] == [True] * (len(steps) - 1) + [False]


def test_the_report_tells_of_a_changed_step_before_any_case(monkeypatch):
    monkeypatch.setattr(mt.NormalizeIntensity, "__call__", plus_seven(mt.NormalizeIntensity.__call__))
    with one_warning("NormalizeIntensityd runs as it is"):
        (line,) = ours.accelerate([mt.NormalizeIntensityd("image")]).report.lines
    assert line.status == "run as it is" and "other values" in line.reason


@pytest.mark.parametrize("kind", [mt.Orientation, mt.Spacing])
def test_a_changed_inverse_runs_as_it_is(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(kind, "inverse", plus_seven(kind.inverse))
    chain = mt.Compose(
        [mt.LoadImaged(KEYS, ensure_channel_first=True), mt.Orientationd(KEYS, "SLP"), mt.Spacingd(KEYS, 2, mode=MODES)]
    )
    case, post = chain(write_case(tmp_path)), [mt.Invertd("pred", chain, "image")]
    case["pred"] = case["image"].clone()
    with one_warning("Invertd runs as it is"):
        assert_same(ours.accelerate(post)(copy.deepcopy(case)), mt.Compose(post)(case))


def test_a_changed_writer_writes_the_file(tmp_path, monkeypatch):
    create = NibabelWriter.create_backend_obj
    monkeypatch.setattr(NibabelWriter, "create_backend_obj", lambda _, data, **options: create(data + 7, **options))
    case = mt.LoadImaged(KEYS, ensure_channel_first=True)(write_case(tmp_path))
    with one_warning("SaveImaged runs as it is"):
        ours.accelerate([mt.SaveImaged("label", output_dir=tmp_path, separate_folder=False, print_log=False)])(case)
    assert np.array_equal(mt.LoadImage()(tmp_path / "label_trans.nii.gz"), case["label"][0] + 7)


def test_a_fault_of_ours_is_no_silent_fallback(tmp_path, monkeypatch):
    fast, case = (
        ours.accelerate([mt.LoadImaged(KEYS, ensure_channel_first=True), mt.ScaleIntensityd("image")]),
        write_case(tmp_path),
    )
    fast(case)
    monkeypatch.setattr("monai_fgbg.ops.statistics.extremes", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fast(case)
