"""Each kind of step that is folded, with arguments that take its branches. The self-test and the tests run them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

KEYS = ["image", "label"]


def each_op(rank: int) -> dict[str, Callable[[], Any]]:
    """For each name, a function that makes a step which is folded on images with `rank` axes."""
    modes, linear = ("bilinear", "nearest"), ("bilinear" if rank == 2 else "trilinear", "nearest")
    ranges: Any = {"rotate_range": (0.4,) * rank, "scale_range": (0.2,) * rank, "translate_range": (2,) * rank}

    def flips() -> list[Any]:
        return [
            mt.RandFlipd(KEYS, 0.7, 0),
            mt.RandRotate90d(KEYS, 0.7),
            mt.RandShiftIntensityd("image", 1, prob=1),
        ]

    def on_a_copy(step: Any) -> mt.Compose:
        """MONAI's works in place, and its patches may overlap."""
        return mt.Compose([mt.Flipd(KEYS), step])

    def on_its_size(kind: Any, keys: Any, **options: Any) -> mt.Compose:
        """A smooth field is made for one size."""
        step = kind(keys, (9, 12, 7)[:rank], (3, 2, 4)[:rank], prob=0.8, **options)
        return mt.Compose([mt.ResizeWithPadOrCropd(KEYS, (9, 12, 7)[:rank]), step])

    elastic: Any = (
        lambda **more: mt.Rand2DElasticd(KEYS, 4, (0.2, 0.5), **more),
        lambda **more: mt.Rand3DElasticd(KEYS, (1, 2), (5, 20), **more),
    )[rank - 2]
    return {
        "affine": lambda: mt.RandAffined(KEYS, prob=0.7, mode=modes, shear_range=(0.1,), **ranges),
        "affine to a size": lambda: mt.RandAffined(KEYS, (7,) * rank, 1, mode=modes, padding_mode="zeros", **ranges),
        "cached affine": lambda: mt.RandAffined(
            KEYS, (6,) * rank, 1, mode=modes, padding_mode="border", cache_grid=True, **ranges
        ),
        "fixed affine": lambda: mt.Affined(KEYS, 0.3, scale_params=(1.13,) * rank, mode=modes),
        "rotation": lambda: mt.RandRotated(KEYS, 0.5, 0.3, 0.2, 0.7, mode=modes),
        "growing rotation": lambda: mt.RandRotated(
            KEYS, 0.5, prob=1, keep_size=False, mode=modes, padding_mode="zeros", align_corners=True
        ),
        "fixed rotation": lambda: mt.Rotated(KEYS, 0.3, mode=modes, padding_mode="reflection"),
        "area zoom": lambda: mt.RandZoomd(KEYS, 0.8, 0.7, 1.4, ("area", "nearest")),
        "linear zoom": lambda: mt.RandZoomd(KEYS, 0.8, 0.7, 1.4, linear, "constant", (True, None)),
        "fixed zoom": lambda: mt.Zoomd(KEYS, 1.3, (linear[0], "nearest-exact"), keep_size=False),
        "resize": lambda: mt.Resized(KEYS, (13, 5, 8)[:rank], mode=linear),
        "longest resize": lambda: mt.Resized(KEYS, 11, "longest", ("area", "nearest-exact")),
        "elastic": lambda: elastic(prob=0.8, mode=modes, **ranges),
        "elastic alone": lambda: elastic(prob=1, mode=modes),
        "whole steps": lambda: mt.Affined(KEYS, translate_params=(2, -1), mode=modes, padding_mode="zeros"),
        "elastic to a size": lambda: elastic(
            spatial_size=(7,) * rank, prob=1 if rank == 2 else 0.6, mode=modes, padding_mode="zeros"
        ),
        "center crop": lambda: mt.CenterSpatialCropd(KEYS, (5, -1, 4)[:rank]),
        "fixed crop": lambda: mt.SpatialCropd(KEYS, roi_start=(1,) * rank, roi_end=(6,) * rank),
        "pad or crop": lambda: mt.ResizeWithPadOrCropd(KEYS, (12, 4, 9)[:rank], ("edge", "constant")),
        "pad": lambda: mt.SpatialPadd(KEYS, 11, value=3),
        "border": lambda: mt.BorderPadd(KEYS, 1, "reflect"),
        "pad by extremes": lambda: mt.SpatialPadd(KEYS, (13, 4, 12)[:rank], mode=("minimum", "maximum")),
        "divisible": lambda: mt.DivisiblePadd(KEYS, 4),
        "flip": lambda: mt.Flipd(KEYS, (0, -1)),
        "axis flip": lambda: mt.RandAxisFlipd(KEYS, 0.7),
        "turns": lambda: mt.RandRotate90d(KEYS, 0.7, 4, (rank - 1, 0)),
        "fixed turns": lambda: mt.Rotate90d(KEYS, -1),
        "shift": lambda: mt.RandShiftIntensityd("image", 0.3, prob=0.6, channel_wise=True),
        "scale": lambda: mt.RandScaleIntensityd("image", (-2, 1), prob=0.6),
        "fixed shift": lambda: mt.ShiftIntensityd("image", 1),
        "fixed scale": lambda: mt.ScaleIntensityd("image", None, None, -3),
        "to a range": lambda: mt.ScaleIntensityd("image", -1, 2, channel_wise=True),
        "median": lambda: mt.MedianSmoothd("image", (1, 2, 0)[:rank]),
        "field of exponents": lambda: on_its_size(mt.RandSmoothFieldAdjustContrastd, "image", gamma=(1, 3), pad=1),
        "field of factors": lambda: on_its_size(mt.RandSmoothFieldAdjustIntensityd, "image", mode=linear[0]),
        "smooth deformation": lambda: on_its_size(
            mt.RandSmoothDeformd, KEYS, field_mode=linear[0], def_range=0.3, grid_mode=modes
        ),
        "window": lambda: mt.ScaleIntensityRanged("image", -1, 1.5, 0, 2, clip=True),
        "contrast": lambda: mt.RandAdjustContrastd("image", 0.7, (0.9, 2.5)),
        "retained contrast": lambda: mt.RandAdjustContrastd("image", 1, (0.9, 1.5), True, True),
        "fixed mean": lambda: mt.RandScaleIntensityFixedMeand("image", 0.3, preserve_range=True, prob=0.7),
        "deviation shift": lambda: on_a_copy(mt.RandStdShiftIntensityd("image", 0.5, 0.7, channel_wise=True)),
        "histogram": lambda: mt.RandHistogramShiftd("image", (4, 9), 0.7),
        "bias": lambda: mt.RandBiasFieldd("image", prob=0.7),
        "noise": lambda: mt.RandGaussianNoised("image", 0.7),
        "smooth": lambda: mt.RandGaussianSmoothd("image", prob=0.7),
        "sharpen": lambda: mt.RandGaussianSharpend("image", alpha=(1, 3), prob=0.7),
        "normalize": lambda: on_a_copy(mt.NormalizeIntensityd("image", channel_wise=True)),
        "low resolution": lambda: mt.RandSimulateLowResolutiond("image", 0.7, upsample_mode=linear[0]),
        "dropout": lambda: mt.RandCoarseDropoutd("image", 2, 3, max_holes=4, max_spatial_size=4, prob=0.8),
        "kept holes": lambda: mt.RandCoarseDropoutd(KEYS, 3, 4, False, 0.0, prob=0.8),
        "tensor": lambda: mt.ToTensord(KEYS),
        "type": lambda: mt.EnsureTyped(KEYS, dtype=torch.float32),
        "cast": lambda: mt.CastToTyped("label", np.uint8),
        "identity": lambda: mt.Identityd(KEYS),
        "threshold": lambda: mt.AsDiscreted("label", threshold=1.5),
        "one of": lambda: mt.OneOf(flips(), (1, 2, 3)),
        "some of": lambda: mt.SomeOf(flips(), num_transforms=(1, 3)),
        "any order": lambda: mt.RandomOrder([*flips(), mt.Compose(flips())]),
    }
