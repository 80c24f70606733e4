"""Small NIfTI cases on which preparation and post-processing are folded, with affines that make voxels tie."""

import nibabel
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from monai_fgbg.arrays import whole


@pytest.fixture
def folds_small_cases(monkeypatch):
    monkeypatch.setattr(whole, "SMALLEST", 0)


def affine(sizes, angles=(0, 0, 0), axes=(0, 1, 2), shear=0.0):
    matrix = np.eye(4)
    matrix[:3, :3] = (Rotation.from_euler("xyz", angles).as_matrix() * sizes)[:, axes]
    matrix[0, 1] += shear
    matrix[:3, 3] = -97.3, 12.1, 40.6
    return matrix


AFFINES = {
    "3 mm": affine((3, 3, 3)),
    "flipped": affine((-0.75, -0.75, 5)),
    "sagittal": affine((1, -3, 1.5), axes=(2, 0, 1)),
    "tilted": affine((3, 3, 4), (0.2, 0, 0)),
    "oblique": affine((-3, 3, 1), (0.2, -0.3, 0.1)),
    "sheared": affine((1, 1, 3), shear=0.2),
}


def write_case(folder, grid="3 mm", dtype="<i2", channels=None, scaling=None, ending=".nii.gz", shape=(21, 26, 17)):
    """An image with air around it and many sign changes inside, and a label with the classes of BraTS."""
    random, files = np.random.default_rng(0), {}
    body = np.zeros(shape, bool)
    body[3:-2, 4:-5, 1:-3] = True
    values = random.integers(-4, 5, (*shape, channels or 1)) * 30 + 120 * (np.dtype(dtype).kind == "u")
    image = np.where(body[..., None], values, 0)
    label = random.choice([0, 0, 1, 2, 4], shape) * body
    for key, array in (("image", image if channels else image[..., 0]), ("label", label)):
        stored = np.dtype(dtype if key == "image" else "u1")
        header = nibabel.Nifti1Header(endianness=">" if stored.byteorder == ">" else "<")
        header.set_data_dtype(stored)
        nifti = nibabel.Nifti1Image(array.astype(stored), AFFINES[grid], header)
        if scaling and key == "image":
            nifti.header.set_slope_inter(*scaling)
        files[key] = str(folder / f"{key}{ending}")
        nibabel.save(nifti, files[key])
    return files


def not_folded(fast):
    """The steps that can be folded, and have run as they are."""
    return [f"{line.name}: {line.reason}" for line in fast.report.lines if line.fallbacks]


def assert_folded(fast):
    lines = [line for line in fast.report.lines if not line.is_added and line.name not in ("Peek", "Lambdad")]
    assert lines and [f"{line.name}: {line.reason}" for line in lines if not line.is_folded] == []
