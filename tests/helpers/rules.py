"""Cases with a real map of classes, and each way in which a chain is run under the rules."""

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
from monai.data import CacheDataset, Dataset

import monai_fgbg as ours
from monai_fgbg.arrays import whole
from tests.helpers import KEYS, refused, warnings_are

LOAD, MODES = mt.LoadImaged(KEYS, ensure_channel_first=True), ("bilinear", "nearest")
GRID = np.diag([2.0, 2.0, 3.0, 1.0])


def organs(classes=(1, 2, 3), shape=(24, 26, 20)):
    """A noisy image with zeros around it, and a label with one box for each of the `classes`."""
    image, label = np.zeros((2, *shape), np.float32)
    image[2:-2, 3:-3, 1:-1] = np.random.default_rng(0).integers(20, 200, image[2:-2, 3:-3, 1:-1].shape)
    for at, value in enumerate(classes):
        label[4 + 5 * at : 9 + 5 * at, 6:20, 3:17] = value
    return image, label


def saved(folder, affine=GRID, **arrays):
    folder.mkdir(exist_ok=True, parents=True)
    for key, array in arrays.items():
        nibabel.save(nibabel.Nifti1Image(array, affine), folder / f"{key}.nii.gz")
    return {key: str(folder / f"{key}.nii.gz") for key in arrays}


def organ_case(folder, classes=(1, 2, 3)):
    return saved(folder, **dict(zip(KEYS, organs(classes))))


WAYS = {
    "accelerate": lambda steps, case, _, **options: ours.accelerate(steps, **options)(case),
    "loader": lambda steps, case, _, **options: next(
        iter(ours.PatchLoader(Dataset([case], mt.Compose(steps)), **options))
    ),
    "cached by MONAI": lambda steps, case, _, **options: next(
        iter(ours.PatchLoader(CacheDataset([case], mt.Compose(steps), progress=False), **options))
    ),
    "patch cache": lambda steps, case, folder, **options: ours.PatchCacheDataset([case], steps, folder, **options)[0],
}


@pytest.fixture(params=[0, 1 << 17], ids=["folded", "small"])
def any_size(request, monkeypatch):
    monkeypatch.setattr(whole, "SMALLEST", request.param)


def assert_refused(rule, steps, case, *phrases, **options):
    """The rule refuses before any random step fires, and `allow` lets the chain run."""
    with refused(rule, *phrases):
        ours.accelerate(steps, **options)(case)
    with warnings_are("ignore"):
        return ours.accelerate(steps, allow=rule, **options)(case)


def assert_quiet(steps, case, **options):
    with warnings_are("error"):
        return ours.accelerate(steps, **options)(case)
