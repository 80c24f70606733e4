"""Compile the Numba kernels now, such as in a Dockerfile. NUMBA_CACHE_DIR says where they are kept."""

from __future__ import annotations

import argparse
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import monai.transforms as mt
import nibabel
import numpy as np
import torch
from monai.data import MetaTensor

from .._core.compiled import cache_folder, has_numba
from .._core.compiling import compile_at_first_use
from ..arrays.whole import folding_any_size
from ..compiler.accelerate import accelerate
from ..kernels.holes import fill_holes
from ..kernels.job import ADD, PointOp
from ..kernels.operations import apply_point_ops
from ..kernels.zoom import zoom_cubic, zoom_labels, zoom_linear
from ..metrics.dice import DiceMetric
from ..metrics.distances import HausdorffDistanceMetric
from ..ops.registry import KEYS, MODES, examples
from ..transforms.fgbg_indices import FgBgToIndices
from ..transforms.weighted_crop import RandWeightedCrop
from .phantom import ct_phantom
from .trials import nnunet_differences

_SHAPE = (24, 20, 18)
_SCANNED_SHAPE = (1, 256, 128, 128)  # a smaller label is scanned without a kernel
_DRAWN_SIZE = 32  # the noise of a smaller patch is drawn without a kernel
_STORED = (np.int16, np.uint8), (np.float32, np.float32)  # the dtypes of an image and its label


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    if not has_numba():
        raise ValueError(
            "Numba is not installed or is turned off, so there is nothing to compile. Add the extra numba."
        )
    if (kept := cache_folder()) is None:
        raise ValueError("The kernels cannot be kept. Set NUMBA_CACHE_DIR to a folder that can be written.")
    compile_at_first_use()
    print("Compiling all kernels takes about two minutes.", flush=True)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), folding_any_size():
        warnings.simplefilter("ignore")
        for dtypes in _STORED:
            print(f"Images of {dtypes[0].__name__} with labels of {dtypes[1].__name__} ...", flush=True)
            case = _written_case(Path(folder), dtypes)
            for chain in _training_chains():
                for seed in range(3):
                    chain.set_random_state(seed)(case)
            _predict(case, folder)
        print("Scans, and nnU-Net's resampling and batches ...", flush=True)
        _other_kernels()
    print(f"The kernels are in {kept}. That took {time.perf_counter() - start:.0f} s.")
    return 0


def _written_case(folder: Path, dtypes: tuple[Any, Any]) -> dict[str, Path]:
    files = {key: folder / f"{key}.nii" for key in KEYS}
    for path, volume, dtype in zip(files.values(), ct_phantom(_SHAPE), dtypes):
        nibabel.save(nibabel.Nifti1Image(volume.numpy()[0].astype(dtype), np.diag([-1.0, 1, 2, 1])), path)
    return files


def _front() -> list[Any]:
    return [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.ScaleIntensityRangePercentilesd("image", 1, 99, 0, 1, clip=True),
        mt.CropForegroundd(KEYS, "image", allow_smaller=True),
        mt.Orientationd(KEYS, "RAS", labels=("LR", "PA", "IS")),
        mt.Spacingd(KEYS, (0.9, 1.1, 1.3), mode=MODES),
    ]


def _training_chains() -> Iterator[Any]:
    """Each step on patches of a resampled case, and of one that keeps the integers of its file."""
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 8, image_key="image")
    for front in (_front(), [*_front()[:1], mt.ScaleIntensityd("image"), mt.SpatialPadd(KEYS, 30)], _front()[:1]):
        for make in examples(3).values():
            yield accelerate([*front, crop, make()], allow="blended-classes")
    noise = mt.RandGaussianNoised("image", 1)
    yield accelerate([*_front(), crop, examples(3)["affine"](), noise], resample_once=True, fast_noise=True)
    large = [
        *_front(),
        mt.RandSpatialCropd(KEYS, _DRAWN_SIZE),
        mt.SpatialPadd(KEYS, _DRAWN_SIZE),
        mt.Lambdad(KEYS, abs),
    ]
    for step in (
        noise,
        mt.RandAdjustContrastd("image", 1),
        mt.Rand3DElasticd(KEYS, (2, 3), (5, 9), prob=1, mode=MODES),
    ):
        yield accelerate([*large, step])


def _predict(files: dict[str, Path], folder: str) -> None:
    case = (front := accelerate(_front()))(files)
    scores = MetaTensor(torch.randn(3, *case["image"].shape[1:], generator=torch.Generator().manual_seed(0)))
    softmax, argmax = mt.Activationsd("pred", softmax=True), mt.AsDiscreted("pred", argmax=True)
    linear, nearest = (mt.Invertd("pred", front, "image", nearest_interp=mode) for mode in (False, True))
    clean_up = mt.KeepLargestConnectedComponentd("pred"), mt.FillHolesd("pred"), mt.RemoveSmallObjectsd("pred", 2)
    saving = mt.SaveImaged("pred", output_dir=folder, print_log=False)
    for steps in (
        [softmax, linear],
        [argmax, nearest, mt.AsDiscreted("pred", to_onehot=3)],
        [mt.AsDiscreted("label", to_onehot=3)],
        [softmax, linear, argmax, *clean_up, saving],
    ):
        labels = accelerate(steps)(case | {"pred": scores})["pred"]
    accelerate([*clean_up, saving])({"pred": labels})
    one_hot: Any = mt.AsDiscrete(to_onehot=3)(labels)
    for batch in (labels[None], one_hot[None]):
        DiceMetric(num_classes=3)(batch, batch)
        HausdorffDistanceMetric(num_classes=3, spacing=1)(batch, batch.roll(1, -1))


def _other_kernels() -> None:
    label, image = np.zeros(_SCANNED_SHAPE, np.float32), np.ones(_SHAPE, np.float32)
    for dtype in (np.float32, np.uint8):
        FgBgToIndices(compact=True)(label.astype(dtype), label)
    apply_point_ops(image[None], (PointOp(ADD, 1.0),), torch.empty(1, *_SHAPE))  # as on a loader's threads
    fill_holes(image > 0)
    RandWeightedCrop(8)(label, label + 1)
    out = np.empty(np.add(_SHAPE, 3), np.float32)
    zoom_cubic(image, out, None)
    zoom_linear(image, out, ())
    zoom_labels(image.astype(np.int8), out.astype(np.int8), (), False)
    list(nnunet_differences(torch.device("cpu")))
