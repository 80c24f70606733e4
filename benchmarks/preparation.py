"""The fronts of public recipes on scans of the size that users have, from the files to the prepared case."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import monai.transforms as mt
import nibabel
import numpy as np
import torch
from isal import igzip
from torch.nn.functional import interpolate

import monai_fgbg as ours
from monai_fgbg.cli.phantom import ct_phantom

from .cases import KEYS, Case, real_file
from .measure import Row, race, resident_megabytes, skipped

CT_SIZE, BRATS_SIZE, SPACING = (512, 512, 150), (240, 240, 155), (1.5, 1.5, 2.0)
MODES = "bilinear", "nearest"


def _saved(folder: Path, arrays: dict[str, np.ndarray], sizes: tuple[float, ...]) -> Case:
    files = {key: str(folder / f"{key}.nii.gz") for key in arrays}
    for key, array in arrays.items():
        nibabel.save(nibabel.Nifti1Image(array, np.diag([*sizes, 1])), files[key])
    return files


def write_ct(folder: Path, seed: int = 0) -> Case:
    """abdomen_ct with 14 classes, or else the phantom, enlarged to 512x512x150. Noise makes it compress less."""
    if (real := real_file("abdomen_ct")) is None:
        image, label = (value.numpy()[0] for value in ct_phantom((122, 122, 112), seed=seed, lesions=0))
    else:
        small = (mt.LoadImage()(real / f"{key}.nii.gz").numpy() for key in KEYS)
        image, label = (
            np.pad(own, ((0, 0), (10, 11), (0, 0)), constant_values=air) for own, air in zip(small, (-1024, 0))
        )
    image, label = (
        interpolate(torch.from_numpy(own).float()[None, None], CT_SIZE, mode=mode)[0, 0].numpy()[::-1]
        for own, mode in ((image, "trilinear"), (label, "nearest-exact"))
    )
    image = (image + 12 * np.random.default_rng(seed).standard_normal(CT_SIZE, "f4")).round().clip(-1024, 3000)
    arrays = {"image": image.astype("i2"), "label": np.where(label < 14, label, 0).astype("u1")}
    return _saved(folder, arrays, (-366 / 512, 366 / 512, 336 / 150))


def write_brats(folder: Path) -> Case:
    """A generated brain in zeros, with a file of int16 for each of four channels, as BraTS has them."""
    radius = np.linalg.norm((np.indices(BRATS_SIZE, "f4").T - (120, 120, 77)) / (70, 85, 62), axis=-1).T
    noise = np.random.default_rng(0).normal(600, 90, (4, *BRATS_SIZE))
    arrays = {str(at): (own * (radius < 1)).astype("i2") for at, own in enumerate(noise)}
    label = np.select([radius < 0.1, radius < 0.2, radius < 0.35], [1, 4, 2]).astype("u1")
    *images, label_file = _saved(folder, arrays | {"mask": label}, (-1, -1, 1)).values()
    return {"image": images, "label": label_file}


def ct_front(low: float, high: float) -> list[Any]:
    return [
        mt.LoadImaged(KEYS),
        mt.EnsureChannelFirstd(KEYS),
        mt.ScaleIntensityRanged("image", low, high, 0.0, 1.0, clip=True),
        mt.CropForegroundd(KEYS, "image", allow_smaller=True),
        mt.Orientationd(KEYS, "RAS"),
        mt.Spacingd(KEYS, SPACING, mode=MODES),
    ]


def brats_front() -> list[Any]:
    return [
        mt.LoadImaged(KEYS),
        mt.EnsureChannelFirstd("image"),
        mt.EnsureTyped(KEYS),
        mt.ConvertToMultiChannelBasedOnBratsClassesd("label"),
        mt.Orientationd(KEYS, "RAS"),
        mt.Spacingd(KEYS, (1.0, 1.0, 1.0), mode=MODES),
        mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
    ]


def with_simpleitk(case: Case) -> list[np.ndarray]:
    """The spleen's front. It stays in int16 for as long as it can, and flips in the one resampling."""
    sitk = importlib.import_module("SimpleITK")
    image, label = (sitk.ReadImage(case[key]) for key in KEYS)
    above = sitk.GetArrayViewFromImage(image) > -57
    lines = [np.flatnonzero(above.any(axis=others)) for others in ((0, 1), (0, 2), (1, 2))]
    box = tuple(slice(int(line[0]), int(line[-1]) + 1) for line in lines)
    image = sitk.IntensityWindowing(sitk.Cast(image[box], sitk.sitkFloat32), -57, 164, 0, 1)
    size = [
        round((length - 1) * old / new + 1) for length, old, new in zip(image.GetSize(), image.GetSpacing(), SPACING)
    ]
    grid = sitk.Image(size, sitk.sitkUInt8)
    grid.SetSpacing(SPACING)
    grid.SetOrigin(image.TransformIndexToPhysicalPoint((image.GetSize()[0] - 1, 0, 0)))
    grid.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
    resampled = (
        sitk.Resample(own, grid, sitk.Transform(), mode, 0, sitk.sitkFloat32)
        for own, mode in ((image, sitk.sitkLinear), (label, sitk.sitkNearestNeighbor))
    )
    return [np.ascontiguousarray(sitk.GetArrayViewFromImage(own).T) for own in resampled]


def with_medrs(medrs: Any, case: Case) -> list[np.ndarray]:
    """The spleen's front. NumPy finds the box, for which medrs has no step, and flips, which takes medrs seconds."""
    image, label = (medrs.load(case[key]) for key in KEYS)
    above = (voxels := image.to_numpy_native()) > -57
    lines = [np.flatnonzero(above.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    box = tuple(slice(int(line[0]), int(line[-1]) + 1) for line in lines)
    affine = np.array(image.affine, np.float32)
    image, label = (medrs.NiftiImage(own[box].astype("f4"), affine) for own in (voxels, label.to_numpy_native()))
    pipeline = medrs.TransformPipeline().clamp(-57, 164).rescale(0, 1).resample_to_spacing(SPACING)
    return [own.to_numpy()[::-1] for own in (pipeline.apply(image), label.resample(SPACING, "nearest"))]


def inflate(case: Case) -> None:
    for name in (*np.ravel(case["image"]), case["label"]):
        igzip.decompress(Path(name).read_bytes())


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        ct, brats = write_ct(Path(scratch)), write_brats(Path(scratch))
        for work, case, steps in (
            ("the front of the spleen tutorial", ct, ct_front(-57, 164)),
            ("the front of Swin UNETR on BTCV", ct, ct_front(-175, 250)),
            ("the front of BraTS", brats, brats_front()),
        ):
            mine, theirs = partial(ours.accelerate(steps), case), partial(mt.Compose(steps), case)
            peers = [("MONAI", theirs), ("only inflating, on one thread", partial(inflate, case))]
            peers += [("SimpleITK", partial(with_simpleitk, case))] * ("spleen" in work)
            if "spleen" in work:
                try:
                    peers.append(("medrs", partial(with_medrs, importlib.import_module("medrs"), case)))
                except ImportError as error:
                    skipped("medrs", error)
            yield from race(work, mine, *peers, rounds=3)
            yield Row(f"{work}, peak memory", "MONAI", resident_megabytes(theirs), resident_megabytes(mine), "MB")
