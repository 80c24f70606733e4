"""nnU-Net's preprocessing with our stand-ins, beside itself without them."""

import gzip
from functools import partial

import nibabel
import numpy as np
import pytest
import SimpleITK
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling import default_resampling
from scipy.ndimage import gaussian_filter

from benchmarks.nnunet_data import export_of
from monai_fgbg.nnunet import preprocessing, resampling
from monai_fgbg.nnunet.stand_ins import PREPROCESSING, standing_in
from tests.helpers import one_warning

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::monai_fgbg.FgBgWarning")]

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.standard_normal((2, 18, 20, 24), np.float32)
LABELS = np.digitize(gaussian_filter(IMAGE, (0, 1, 1, 1)), [-0.1, 0, 0.1, 0.2]).astype(np.float32) - 1
ABOUT = {"labels": {"background": 0, "a": 1, "b": 2, "c": 3}}
GRIDS = {
    "larger": ((27, 40, 31), (1, 1, 1), (0.7, 0.5, 0.8)),
    "smaller": ((9, 15, 12), (1, 1, 1), (2, 1.3, 2)),
    "one axis": ((18, 20, 36), (1, 1, 1), (1, 1, 0.7)),
    "thick scan": ((45, 15, 36), (5, 1, 1), (2, 1.3, 0.7)),
    "thick in the middle": ((27, 10, 36), (1, 4, 1), (0.7, 8, 0.7)),
    "thick plans": ((27, 30, 5), (1, 1, 1), (0.7, 0.7, 5)),
    "only the thick axis": ((36, 20, 24), (4, 1, 1), (2, 1, 1)),
    "2d": ((18, 30, 36), (999, 1, 1), (999, 0.7, 0.7)),
}


def both(work):
    with standing_in([PREPROCESSING]):
        ours = work()
    return ours, work()


def resampled(data, grid, **options):
    return both(
        partial(default_resampling.resample_data_or_seg_to_shape, data, *grid, force_separate_z=None, **options)
    )


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(("is_seg", "order"), [(False, 3), (True, 1), (False, 1), (False, 0), (True, 0)])
def test_the_resampling_is_nnunets(monkeypatch, grid, is_seg, order):
    fills, usual = [], resampling._fill
    monkeypatch.setattr(resampling, "_fill", lambda *given: fills.append(usual(*given)))
    ours, theirs = resampled(LABELS if is_seg else IMAGE, GRIDS[grid], is_seg=is_seg, order=order)
    assert fills and ours.dtype == theirs.dtype and ours.flags.c_contiguous
    np.testing.assert_allclose(ours, theirs, 0, 2e-6 if order == 3 else 0)


@pytest.mark.parametrize(
    ("data", "options", "reason"),
    [
        (IMAGE, {"order": 2}, "order 2"),
        (LABELS, {"is_seg": True, "order": 1, "order_z": 1}, "order_z=1"),
        (IMAGE.astype(float), {}, "neither float32 nor float16"),
        (np.where(IMAGE > 3, np.nan, IMAGE), {}, "NaN"),
    ],
)
def test_other_resamplings_are_left_to_nnunet(data, options, reason):
    with one_warning("nnU-Net's own resampling", reason):
        np.testing.assert_array_equal(*resampled(data, GRIDS["thick scan"], **options))


def test_unknown_ties_are_left_to_nnunet(monkeypatch):
    monkeypatch.setattr(resampling, "zoom_labels", lambda _, out, *__: out.fill(0))
    with one_warning("nnU-Net's own resampling of labels", "ties"):
        np.testing.assert_array_equal(*resampled(LABELS, GRIDS["larger"], is_seg=True, order=1))


@pytest.fixture
def case(tmp_path, monkeypatch):
    """Two channels that are zero in a margin and in a hole, and their label."""
    monkeypatch.setattr(preprocessing, "_FEW_VOXELS", 0)
    inside = np.zeros(IMAGE.shape[1:], bool)
    inside[1:-1, 2:, :-3], inside[5:9, 6:9, 7:12], inside[:6, :7, :5] = True, False, False
    paths = [str(tmp_path / f"{name}.nii.gz") for name in ("t1", "t2", "label")]
    for path, voxels in zip(paths, [*((IMAGE + 5) * inside), LABELS[0].clip(0).astype(np.uint8)]):
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1, 1.2, 4, 1])), path)
    return paths[:2], paths[2]


def run_case(preprocessor, images, label, order=(0, 1, 2), spacing=(2, 0.8, 0.9)):
    normalization = {"normalization_schemes": ["ZScoreNormalization"] * 2, "use_mask_for_norm": [True, False]}
    plans, configuration, _ = export_of((1, 1, 1), (1, 1, 1), 0, order, spacing=list(spacing), **normalization)
    return both(partial(preprocessor(False).run_case, images, label, plans, configuration, ABOUT))


@pytest.mark.parametrize(
    ("order", "spacing"), [((0, 1, 2), (2, 0.8, 0.9)), ((2, 0, 1), (1, 1, 1)), ((0, 1, 2), (1, 2))]
)
def test_a_case_is_nnunets(case, order, spacing):
    """A cascade's prediction takes this path too, with the label of the stage before."""
    ours, theirs = run_case(DefaultPreprocessor, *case, order, spacing)
    assert type(ours[0]) is np.ndarray and [each.dtype for each in ours[:2]] == [each.dtype for each in theirs[:2]]
    np.testing.assert_allclose(ours[0], theirs[0], 0, 2e-6)
    np.testing.assert_equal(ours[1:], theirs[1:])
    assert np.unique(theirs[1]).tolist() == [-1, 0, 1, 2, 3]


def test_the_mask_is_resampled_only_for_a_subclass(case):
    ours, theirs = run_case(DefaultPreprocessor, case[0], None)
    np.testing.assert_allclose(ours[0], theirs[0], 0, 2e-6)
    assert ours[1].size == 1 and ours[2] == theirs[2]
    ours, theirs = run_case(type("Mine", (DefaultPreprocessor,), {}), case[0], None)
    np.testing.assert_array_equal(ours[1], theirs[1], strict=True)


def write_scan(path, voxels=IMAGE[0] * 100, dtype="<i2", affine=None, slope=None):
    header = nibabel.Nifti1Header(endianness=dtype[0])
    image = nibabel.Nifti1Image(voxels.astype(dtype), np.eye(4) if affine is None else np.array(affine), header)
    image.set_data_dtype(dtype)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"it moves the voxels"))
    if slope:
        image.header.set_slope_inter(slope, 1)
    nibabel.save(image, path)
    return str(path)


TILTED = [[0, -1.6, 1.8, 0], [0.7, 0, 0, -3.5], [0, 1.2, 2.4, 9], [0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({}, True),
        ({"affine": TILTED, "dtype": ">i2"}, True),
        ({"dtype": "<f8"}, True),
        ({"slope": 0.3}, False),
        ({"voxels": np.where(IMAGE[0] > 2, np.nan, 1), "dtype": "<f4"}, False),
        ({"voxels": IMAGE[0, 0]}, False),
        ({"voxels": IMAGE[0, :, :, :1]}, False),
        ({"voxels": IMAGE.T}, False),
    ],
)
def test_a_file_is_read_as_by_simpleitk(tmp_path, monkeypatch, options, is_ours):
    reads, usual = [], SimpleITK.ReadImage
    monkeypatch.setattr(SimpleITK, "ReadImage", lambda path: reads.append(path) or usual(path))
    ours, theirs = both(partial(SimpleITKIO().read_images, [write_scan(tmp_path / "a.nii.gz", **options)]))
    np.testing.assert_array_equal(ours[0], theirs[0], strict=True)
    assert repr(ours[1]) == repr(theirs[1]) and len(reads) == 2 - is_ours


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-2000],
        lambda data: data[:-8] + bytes(8),
        lambda data: data[:5000] + bytes(40) + data[5040:],
        lambda data: gzip.compress(gzip.decompress(data)[:-10]),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage):
    write_scan(path := tmp_path / "a.nii.gz")
    path.write_bytes(damage(path.read_bytes()))
    with standing_in([PREPROCESSING]), pytest.raises(ValueError, match=r"a\.nii\.gz is damaged"):
        SimpleITKIO().read_images([str(path)])
