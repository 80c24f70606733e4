"""The folded front of a chain gives MONAI's cases bit for bit, and says where it could not be folded."""

import copy
import gzip
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import CacheDataset, MetaTensor, PersistentDataset

import monai_fgbg as ours
from monai_fgbg.arrays import whole
from monai_fgbg.kernels import grid_sample
from tests.helpers import KEYS, assert_same, entries, raises_inside_compose
from tests.helpers.scans import AFFINES, assert_folded, not_folded, write_case

pytestmark = pytest.mark.usefixtures("folds_small_cases")
MODES = "bilinear", "nearest"


def load(**options):
    return mt.LoadImaged(KEYS, ensure_channel_first=True, **options)


def spleen():
    return [
        mt.LoadImaged(KEYS),
        mt.EnsureChannelFirstd(KEYS),
        mt.ScaleIntensityRanged("image", -57, 164, 0.0, 1.0, clip=True),
        mt.CropForegroundd(KEYS, "image", allow_smaller=True),
        mt.Orientationd(KEYS, "RAS"),
        mt.Spacingd(KEYS, (1.5, 1.5, 2.0), mode=MODES),
        mt.EnsureTyped(KEYS),
    ]


def compare(steps, case, folded=True):
    fast = ours.accelerate(steps)
    found, expected = fast(copy.deepcopy(case)), mt.Compose(steps)(copy.deepcopy(case))
    assert_same(found, expected)
    assert list(found) == list(expected)
    for key in KEYS:
        traces = (getattr(each.get(key), "applied_operations", ()) for each in (found, expected))
        assert all(mine["id"] == theirs["id"] for mine, theirs in zip(*traces))
    if folded:
        assert_folded(fast)
    return fast


STEPS = {
    "window": lambda: mt.ScaleIntensityRanged("image", -57, 164, -1.0, 1.0, clip=True),
    "window to bytes": lambda: mt.ScaleIntensityRanged("image", -57, 164, 0, 255, clip=True, dtype=np.uint8),
    "min and max": lambda: mt.ScaleIntensityd("image", -1, 2),
    "min and max by channel": lambda: mt.ScaleIntensityd(KEYS, channel_wise=True),
    "factor": lambda: mt.ScaleIntensityd("image", None, None, 0.3),
    "percentiles": lambda: mt.ScaleIntensityRangePercentilesd("image", 3.3, 99.5, 0, 1, clip=True),
    "relative percentiles": lambda: mt.ScaleIntensityRangePercentilesd("image", 1, 97, 0, 2, False, True, True),
    "normalize nonzero": lambda: mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
    "normalize, as a bundle says it": lambda: mt.NormalizeIntensityd("image", nonzero="True", channel_wise="True"),
    "normalize given": lambda: mt.NormalizeIntensityd("image", 30.0, 7.0, nonzero=True),
    "threshold": lambda: mt.ThresholdIntensityd("image", 40, above=False, cval=40),
    "cast": lambda: mt.CastToTyped(KEYS, (np.float64, torch.uint8)),
    "half": lambda: mt.CastToTyped("image", torch.float16),
    "mapped labels": lambda: mt.MapLabelValued("label", (1, 4), (4, 3)),
    "filtered labels": lambda: mt.LabelFilterd("label", (2, 4)),
    "edge": lambda: mt.SpatialPadd(KEYS, 30, mode=("edge", "reflect")),
    "flip": lambda: mt.Flipd(KEYS, (0, 2)),
    "turn": lambda: mt.Rotate90d(KEYS, 3, (0, 2)),
    "rotation": lambda: mt.Rotated(KEYS, (0.3, 0, 0.1), mode=MODES),
    "zoom": lambda: mt.Zoomd(KEYS, 0.8, ("trilinear", "nearest")),
    "BraTS": lambda: mt.ConvertToMultiChannelBasedOnBratsClassesd("label"),
    "orientation": lambda: mt.Orientationd(KEYS, "SLP"),
    "foreground": lambda: mt.CropForegroundd(KEYS, "label", allow_smaller=True, margin=(1, 9, 0)),
    "foreground, padded": lambda: mt.CropForegroundd(KEYS, "image", margin=3, allow_smaller=False, k_divisible=8),
    "foreground by a function": lambda: mt.CropForegroundd(KEYS, "image", lambda x: x > x.float().mean(), 0),
    "crop": lambda: mt.SpatialCropd(KEYS, roi_start=(1, 0, 2), roi_end=(50, 14, 9)),
    "center": lambda: mt.CenterSpatialCropd(KEYS, (9, -1, 40)),
    "center by scale": lambda: mt.CenterScaleCropd(KEYS, 0.8),
    "pad": lambda: mt.SpatialPadd(KEYS, (30, 8, 24), value=3),
    "border": lambda: mt.BorderPadd(KEYS, (1, 2, 0, 3, 4, 0)),
    "divisible": lambda: mt.DivisiblePadd(KEYS, 4, method="end"),
    "fit": lambda: mt.ResizeWithPadOrCropd(KEYS, (12, 31, 20)),
    "resize": lambda: mt.Resized(KEYS, (30, 11, 16), mode=("trilinear", "nearest")),
    "resize by area": lambda: mt.Resized(KEYS, 15, "longest", mode=("area", "nearest-exact")),
    "spacing": lambda: mt.Spacingd(KEYS, (1.5, 1.5, 2), mode=MODES),
    "spacing in float32": lambda: mt.Spacingd(KEYS, (1.5, 6, 2), mode=MODES, dtype=np.float32, align_corners=True),
    "diagonal": lambda: mt.Spacingd(KEYS, (3, 3, 3), diagonal=True, mode=MODES, padding_mode="zeros"),
}


@pytest.mark.parametrize("stored", ["<i2", "<f4"])
@pytest.mark.parametrize("name", STEPS)
def test_each_step(name, stored, tmp_path):
    compare([load(), STEPS[name]()], write_case(tmp_path, "sagittal", stored, channels=2))


@pytest.mark.parametrize("channel_wise", [False, True])
def test_a_normalization_is_monais_up_to_the_order_of_its_sums(channel_wise, tmp_path):
    steps, case = [load(), mt.NormalizeIntensityd("image", channel_wise=channel_wise)], write_case(tmp_path, channels=2)
    assert_same((fast := ours.accelerate(steps))(case), mt.Compose(steps)(case), rounding=1e-6)
    assert not not_folded(fast)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("grid", AFFINES)
def test_ties_of_a_new_spacing_fall_as_in_monai(grid, align_corners, tmp_path):
    spacing = mt.Spacingd(KEYS, (1.5, 1.5, 2), mode=MODES, align_corners=align_corners)
    compare([load(), mt.Orientationd(KEYS, "RAS"), spacing], write_case(tmp_path, grid))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@given(
    names=st.lists(st.sampled_from(sorted(set(STEPS) - {"BraTS"})), min_size=2, max_size=5),
    grid=st.sampled_from(sorted(AFFINES)),
    stored=st.sampled_from(["u1", ">i2", "<u2", "<i4", "<f4", ">f8"]),
    channels=st.sampled_from([None, 3]),
    dtype=st.sampled_from([np.float32, np.float32, None]),
)
def test_random_fronts(names, grid, stored, channels, dtype, tmp_path_factory):
    case = write_case(tmp_path_factory.mktemp("case"), grid, stored, channels)
    steps = [load(dtype=dtype), *(STEPS[name]() for name in names)]
    try:
        mt.Compose(steps)(case)
    except RuntimeError:
        with pytest.raises((RuntimeError, ValueError)):  # Compose wraps an error, and a folded step does not
            ours.accelerate(steps)(case)
    else:
        compare(steps, case, folded=False)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        ({"dtype": ">i2", "scaling": (0.37, -11.5)}, {}),
        ({"dtype": "<u2", "ending": ".nii"}, {"dtype": None}),
        ({"dtype": ">f8", "scaling": (2, 1)}, {"reader": "NibabelReader", "simple_keys": True}),
        ({"dtype": "u1", "channels": 3}, {"image_only": False}),
    ],
)
def test_ways_of_storing_and_loading(stored, options, tmp_path):
    compare([mt.LoadImaged(KEYS, **options), *spleen()[1:]], write_case(tmp_path, "flipped", **stored))


def test_a_file_for_each_channel_and_a_label_without_a_channel_axis(tmp_path):
    case = write_case(tmp_path, "flipped")
    steps = [
        mt.LoadImaged(KEYS),
        mt.EnsureChannelFirstd("image"),
        mt.EnsureTyped(KEYS),
        mt.ConvertToMultiChannelBasedOnBratsClassesd("label"),
        mt.Orientationd(KEYS, "RAS"),
        mt.Spacingd(KEYS, (1, 1, 1), mode=MODES),
        mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
    ]
    compare(steps, case | {"image": [case["image"]] * 4})


def test_percentiles_of_more_than_a_million_voxels(tmp_path):
    voxels = np.random.default_rng(0).integers(-30000, 30000, (101, 100, 100), np.int16)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), name := tmp_path / "large.nii")
    compare([load(), STEPS["percentiles"](), mt.ScaleIntensityd("label")], dict.fromkeys(KEYS, name))


def test_without_numba_the_steps_fold_and_the_report_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert str(compare(spleen(), write_case(tmp_path)).report).count("monai_fgbg[numba]") == 7


def test_another_format_is_read_by_monai_and_the_later_steps_fold(tmp_path):
    case = write_case(tmp_path)
    np.save(name := tmp_path / "label.npy", nibabel.load(case["label"]).get_fdata()[None])
    steps = [mt.LoadImaged(KEYS), mt.EnsureChannelFirstd("image"), mt.CropForegroundd("label", "label"), STEPS["fit"]()]
    compare(steps, case | {"label": name})


def test_the_arrays_of_a_case_are_not_written_to(tmp_path):
    case = load()(write_case(tmp_path))
    before = copy.deepcopy(case)
    found = ours.accelerate([STEPS["window"](), STEPS["normalize nonzero"](), STEPS["center"]()])(case)
    found["label"] += 1
    assert_same(case, before)


def test_a_users_step_gets_what_monai_would_give_it(tmp_path):
    seen = []

    class Peek(mt.Transform):
        def __call__(self, data):
            seen.append(pickle.loads(pickle.dumps(data)))  # a deep copy shares pixdim, which Spacingd edits
            return data

    compare([*spleen()[:4], Peek(), *spleen()[4:]], write_case(tmp_path, "oblique"))
    assert_same(*seen)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (mt.Spacingd(KEYS, 2, mode=(3, 0)), "the kernels lack the mode '3'"),
        (mt.Spacingd(KEYS, 2, mode=MODES, padding_mode="reflection"), "its padding_mode is reflection"),
        (mt.SpatialPadd(KEYS, 30, mode="minimum"), "it does not move voxels as we know it to"),
        (mt.SpatialPadd(KEYS, 30, mode="wrap"), "the kernels pad only with"),
    ],
)
def test_the_report_says_why_a_step_ran_as_it_is(step, reason, tmp_path):
    _, line = compare([load(), step], write_case(tmp_path), folded=False).report.lines
    assert (line.name, line.status, line.is_folded) == (type(step).__name__, "run as it is", False)
    assert reason in line.reason


def test_small_cases_are_left_to_monai(tmp_path, monkeypatch):
    monkeypatch.setattr(whole, "SMALLEST", 1 << 17)
    lines = not_folded(compare(spleen(), write_case(tmp_path), folded=False))
    assert len(lines) == 6 and all("its input is small" in line for line in lines)


def test_a_spacing_folds_where_torch_rounds_in_a_way_of_its_own(tmp_path, monkeypatch):
    exact = torch.nn.functional.grid_sample

    def off_by_one_bit(values, grid, *arguments):
        return exact(values, grid.nextafter(torch.ones(())), *arguments)

    with monkeypatch.context() as patched:
        patched.setattr(torch.nn.functional, "grid_sample", off_by_one_bit)
        chosen = grid_sample._fuses.__wrapped__(torch.float64)
    assert chosen is None
    monkeypatch.setattr(grid_sample, "_fuses", lambda _: chosen)
    steps, case = [load(), mt.Spacingd(KEYS, (1.7, 1.3, 2.3), mode=MODES)], write_case(tmp_path, "oblique")
    assert_same((fast := ours.accelerate(steps))(case), mt.Compose(steps)(case), rounding=1e-5)
    assert_folded(fast)


def test_a_truncated_file_raises_monais_error(tmp_path):
    case = write_case(tmp_path)
    Path(case["image"]).write_bytes(gzip.compress(gzip.decompress(Path(case["image"]).read_bytes())[:-200]))
    with raises_inside_compose(OSError, "damaged"):
        ours.accelerate(spleen())(case)


def test_a_gzip_file_of_several_members_is_read_whole(tmp_path):
    case = write_case(tmp_path)
    content = gzip.decompress(Path(case["image"]).read_bytes())
    Path(case["image"]).write_bytes(gzip.compress(content[:9000]) + gzip.compress(content[9000:]))
    compare(spleen(), case)


def test_a_lazy_chain_is_folded_up_to_its_first_lazy_step(tmp_path):
    case, chain = (
        write_case(tmp_path, "flipped"),
        mt.Compose(spleen(), lazy=True, overrides={"label": {"mode": "nearest"}}),
    )
    fast = ours.accelerate(chain)
    assert_same(fast(case), chain(case))
    assert "ScaleIntensityRanged" in fast._log.seconds and "Spacingd" not in fast._log.seconds


def training():
    return mt.Compose([*spleen(), mt.RandCropByPosNegLabeld(KEYS, "label", 6, num_samples=16, image_key="image")])


@pytest.mark.parametrize("kind", [CacheDataset, PersistentDataset, ours.PatchCacheDataset])
def test_seeded_patches_under_each_dataset(kind, tmp_path):
    case, chain = write_case(tmp_path, "tilted"), training()
    fast = ours.accelerate(chain)
    dataset = kind([case], fast, **{"progress": False} if kind is CacheDataset else {"cache_dir": tmp_path / "cache"})
    fast.set_random_state(0)
    for mine, theirs in zip(dataset[0], chain.set_random_state(0)(case), strict=True):
        assert all(torch.equal(mine[key], theirs[key]) for key in KEYS)
    assert "Spacingd" in fast._log.seconds and not not_folded(fast)


def test_an_entry_that_monais_steps_have_made_stays_fresh(tmp_path, monkeypatch):
    case = write_case(tmp_path, "oblique")
    with monkeypatch.context() as patched:
        patched.setattr(whole, "SMALLEST", 1 << 30)
        ours.PatchCacheDataset([case], ours.accelerate(training()), tmp_path / "cache")[0]
    before = {path: path.read_bytes() for path in entries(tmp_path / "cache")}
    fast = ours.accelerate(training())
    ours.PatchCacheDataset([case], fast, tmp_path / "cache")[0]
    assert "Spacingd" in fast._log.seconds and not not_folded(fast)
    assert {path: path.read_bytes() for path in entries(tmp_path / "cache")} == before


def test_threads_and_pickles(tmp_path):
    case, fast = write_case(tmp_path), ours.accelerate(spleen())
    expected = mt.Compose(spleen())(case)
    with ThreadPoolExecutor(4) as pool:
        for found in [*pool.map(fast, [case] * 8), pickle.loads(pickle.dumps(fast))(case)]:
            assert_same(found, expected)


def test_the_users_chain_inverts_a_prepared_case(tmp_path):
    case, chain = write_case(tmp_path, "sagittal"), mt.Compose(spleen())
    assert_same(chain.inverse(ours.accelerate(chain)(case)), chain.inverse(chain(case)))


def test_the_summary_says_how_long_preparation_took_and_in_which_steps(tmp_path):
    loader = ours.PatchLoader([write_case(tmp_path)] * 3, training(), progress=False)
    text = loader.summary().split("The loader took")[1]
    assert all(f" s  {name}" in text for name in ("LoadImaged", "Spacingd", "(writing the tensors)"))
    assert not not_folded(loader._chain.whole)


@pytest.mark.slow
@pytest.mark.parametrize("grid", [None, "tilted", "oblique"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_the_real_ct(grid, align_corners, real_data):
    case = load()({key: real_data / f"abdomen_ct/{key}.nii.gz" for key in KEYS})
    if grid:
        case = {key: MetaTensor(value.as_tensor(), torch.tensor(AFFINES[grid])) for key, value in case.items()}
    compare([*spleen()[2:5], mt.Spacingd(KEYS, (1.5, 1.5, 2), mode=MODES, align_corners=align_corners)], case)


@pytest.mark.slow
def test_the_real_ct_from_its_files(real_data):
    compare(spleen(), {key: real_data / f"abdomen_ct/{key}.nii.gz" for key in KEYS})


@pytest.mark.parametrize("name", ["orientation", "spacing", "foreground", "percentiles"])
def test_after_a_random_step_they_fold_and_the_users_chain_inverts_a_batch(name, tmp_path):
    case, chain = write_case(tmp_path, "sagittal"), mt.Compose([load(), mt.RandFlipd(KEYS, 1, 0), STEPS[name]()])
    loader = ours.PatchLoader([case] * 4, chain, num_workers=2, collate_fn=list, progress=False)
    expected = chain.inverse(chain(case))
    for batch in loader:
        found = chain.inverse(batch[0])
        assert all(torch.equal(found[key], expected[key]) for key in KEYS)
    assert_folded(loader._chain.whole)


def test_the_record_of_a_folded_to_tensor_has_the_size(tmp_path):
    (record,) = compare([load(), mt.ToTensord(KEYS)], case := write_case(tmp_path))(case)["image"].applied_operations
    assert tuple(record["orig_size"]) == (21, 26, 17)


def test_the_report_tells_a_front_from_post_processing():
    steps = [
        mt.Activationsd("image", sigmoid=True),
        mt.KeepLargestConnectedComponentd("label"),
        mt.Lambdad("label", abs),
    ]
    lines = ours.accelerate([*steps, mt.RandSpatialCropd(KEYS, 4)]).report.lines[:3]
    assert [(line.status, line.is_folded) for line in lines] == [("cached", True), ("cached", True), ("cached", False)]
    assert [line.status for line in ours.accelerate(steps).report.lines] == ["folded", "folded", "run as it is"]
