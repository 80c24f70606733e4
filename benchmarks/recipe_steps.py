"""Public training recipes, from the end of their preprocessing. MONAI gets cached indices where it can use them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import monai.transforms as mt
import torch
from monai.data import MetaTensor

from .cases import INDEX_KEYS, KEYS, PATCH, Case, ct, phantom

MODES = ("bilinear", "nearest")


def flips(probability: float) -> list[Any]:
    return [mt.RandFlipd(KEYS, probability, axis) for axis in range(3)]


def pos_neg(count: int, patch: tuple[int, ...] = PATCH) -> list[Any]:
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", patch, num_samples=count, **INDEX_KEYS)
    return [mt.FgBgToIndicesd("label", image_key="image"), crop]


def spleen() -> list[Any]:
    return [*pos_neg(4), mt.RandShiftIntensityd("image", 0.1, prob=0.5)]


def swin_unetr() -> list[Any]:
    return [*pos_neg(4), *flips(0.1), mt.RandRotate90d(KEYS, 0.1, 3), mt.RandShiftIntensityd("image", 0.1, prob=0.5)]


def segresnet(count: int = 4, patch: tuple[int, ...] = PATCH) -> list[Any]:
    ranges: Any = {"rotate_range": (0.26,) * 3, "scale_range": (0.2,) * 3}
    return [
        mt.SpatialPadd(KEYS, patch),
        mt.ClassesToIndicesd("label", num_classes=118, max_samples_per_class=3000),
        mt.RandCropByLabelClassesd(KEYS, "label", patch, None, 118, count, indices_key="label_cls_indices", warn=False),
        mt.RandAffined(KEYS, patch, 0.2, mode=MODES, padding_mode="border", cache_grid=True, **ranges),
        *flips(0.5),
        mt.RandGaussianSmoothd("image", (0.5, 1), (0.5, 1), (0.5, 1), prob=0.2),
        mt.RandScaleIntensityd("image", 0.3, prob=0.5),
        mt.RandShiftIntensityd("image", 0.1, prob=0.5),
        mt.RandGaussianNoised("image", 0.2, 0, 0.1),
    ]


def dynunet() -> list[Any]:
    return [
        mt.SpatialPadd(KEYS, PATCH),
        *pos_neg(4),
        mt.RandZoomd(KEYS, 0.15, 0.9, 1.2, ("trilinear", "nearest"), align_corners=(True, None)),
        mt.RandGaussianNoised("image", 0.15, std=0.01),
        mt.RandGaussianSmoothd("image", (0.5, 1.15), (0.5, 1.15), (0.5, 1.15), prob=0.15),
        mt.RandScaleIntensityd("image", 0.3, prob=0.15),
        *flips(0.5),
    ]


def covid() -> list[Any]:
    ranges: Any = {"rotate_range": (0.05, 0.05, None), "scale_range": (0.1, 0.1, None)}
    return [
        mt.SpatialPadd(KEYS, (192, 192, -1), mode="reflect"),
        mt.RandAffined(KEYS, prob=0.15, mode=MODES, **ranges),
        mt.RandCropByPosNegLabeld(KEYS, "label", (192, 192, 16), num_samples=3),
        mt.RandGaussianNoised("image", 0.15, std=0.01),
        *flips(0.5),
    ]


def brats() -> list[Any]:
    return [
        mt.RandSpatialCropd(KEYS, (224, 224, 144)),
        *flips(0.5),
        mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
        mt.RandScaleIntensityd("image", 0.1, prob=1),
        mt.RandShiftIntensityd("image", 0.1, prob=1),
    ]


def four_channels() -> Case:
    """A phantom of the size of a BraTS case, with four sequences and three label channels."""
    image, label = (phantom((240, 240, 155))[key].as_tensor() for key in KEYS)
    stacks = [image * factor for factor in range(1, 5)], [(label > 0), (label == 1), (label == 2)]
    return {key: MetaTensor(torch.cat(stack).float()) for key, stack in zip(KEYS, stacks)}


def abdomen() -> Case:
    return ct() or phantom((243, 191, 168))


def micrograph() -> Case:
    """Three channels of 1024x1024."""
    image, label = (phantom((1024, 1024, 8))[key].as_tensor()[..., 4] for key in KEYS)
    return {
        "image": MetaTensor(torch.cat([image, 1 - image, image * image])),
        "label": MetaTensor(label.float().clone()),
    }


def segresnet_mri(count: int = 4, patch: tuple[int, ...] = PATCH) -> list[Any]:
    return [
        *segresnet(count, patch)[:4],
        mt.RandGaussianNoised("image", 0.2, 0, 0.1),
        mt.RandGaussianSmoothd("image", (0.5, 1), (0.5, 1), (0.5, 1), prob=0.2),
        mt.RandScaleIntensityFixedMeand("image", factors=0.3, prob=0.2),
        *(mt.RandAdjustContrastd("image", 0.2, (0.7, 1.5), inverts, retain_stats=True) for inverts in (True, False)),
        *flips(0.5),
    ]


def shifts_ms() -> list[Any]:
    ranges: Any = {"rotate_range": (math.pi / 12,) * 3, "scale_range": (0.1,) * 3}
    return [
        mt.FgBgToIndicesd("label", image_key="image"),
        mt.RandShiftIntensityd("image", 0.1, prob=1),
        mt.RandScaleIntensityd("image", 0.1, prob=1),
        mt.RandCropByPosNegLabeld(KEYS, "label", (128,) * 3, pos=4, num_samples=2, **INDEX_KEYS),
        mt.RandSpatialCropd(KEYS, PATCH),
        mt.RandFlipd(KEYS, 0.5, (0, 1, 2)),
        *(mt.RandRotate90d(KEYS, 0.5, spatial_axes=plane) for plane in ((0, 1), (1, 2), (0, 2))),
        mt.RandAffined(KEYS, PATCH, 1, mode=MODES, padding_mode="border", cache_grid=True, **ranges),
    ]


def vista_2d() -> list[Any]:
    return [
        mt.RandSpatialCropd(KEYS, (256, 256)),
        mt.RandAffined(KEYS, (256, 256), 0.5, math.pi, scale_range=(0.25, 0.25), mode=MODES, cache_grid=True),
        mt.RandAxisFlipd(KEYS, 0.5),
        mt.RandGaussianNoised("image", 0.25, 0, 0.1),
        mt.RandAdjustContrastd("image", 0.25, (1, 2)),
        mt.RandGaussianSmoothd("image", (1, 2), prob=0.25),
        mt.RandHistogramShiftd("image", 3, 0.25),
        mt.RandGaussianSharpend("image", prob=0.25),
    ]


def classifier() -> list[Any]:
    return [
        mt.SelectItemsd("image"),
        *(mt.RandFlipd("image", 0.5, axis) for axis in range(3)),
        mt.RandSpatialCropd("image", (64, 64, 40)),
        mt.Resized("image", (196, 196, 144), mode="trilinear", align_corners=True),
        mt.RandRotate90d("image", 0.5),
    ]


def self_supervised() -> list[Any]:
    def dropouts(key: str) -> Any:
        holes = mt.RandCoarseDropoutd(key, 6, 5, True, max_spatial_size=32, prob=1)
        return mt.OneOf([holes, mt.RandCoarseDropoutd(key, 6, 20, False, max_spatial_size=64, prob=1)])

    return [
        mt.SelectItemsd("image"),
        mt.RandSpatialCropSamplesd("image", PATCH, 2),
        mt.CopyItemsd("image", 2, ["original", "other"]),
        dropouts("image"),
        dropouts("other"),
    ]


def elastic_patch() -> list[Any]:
    return [mt.RandSpatialCropd(KEYS, PATCH), mt.Rand3DElasticd(KEYS, (5, 8), (100, 200), prob=1, mode=MODES)]


def rotated_patch() -> list[Any]:
    return [mt.RandSpatialCropd(KEYS, PATCH), mt.RandRotated(KEYS, 0.5, 0.5, 0.5, 1, mode=MODES)]


def tiny_2d() -> list[Any]:
    return [mt.RandSpatialCropd(KEYS, (16, 16)), mt.RandFlipd(KEYS, 0.5, 0), mt.RandShiftIntensityd("image", 0.1)]


def smooth_fields() -> list[Any]:
    return [
        *pos_neg(4),
        mt.RandSmoothDeformd(KEYS, PATCH, (5, 5, 5), 1, "trilinear", prob=0.3, def_range=0.05, grid_mode=MODES),
        mt.RandSmoothFieldAdjustContrastd("image", PATCH, (4, 4, 4), mode="trilinear", prob=0.3, gamma=(0.7, 1.5)),
        mt.RandSmoothFieldAdjustIntensityd("image", PATCH, (4, 4, 4), prob=0.3),
        mt.OneOf([mt.MedianSmoothd("image", 1), mt.Identityd("image")], (1, 4)),
        mt.ScaleIntensityd("image"),
    ]


def cached_whole() -> list[Any]:
    """As in MAISI's ControlNet, no step is random, and a batch is one whole case."""
    return [mt.SelectItemsd(KEYS), mt.Orientationd("label", "RAS"), mt.EnsureTyped("label", dtype=torch.long)]


class Recipe(NamedTuple):
    steps: Callable[[], list[Any]]
    case: Callable[[], Case] = abdomen
    has_options: bool = False  # `resample_once` or `fast_noise` changes it
    batch_size: int = 2
    lazy: bool = False

    def chain(self) -> mt.Compose:
        return mt.Compose(self.steps(), lazy=self.lazy)


RECIPES = {
    "three flips": Recipe(lambda: [*pos_neg(4), *flips(0.5)]),
    "spleen bundle": Recipe(spleen),
    "Swin UNETR on BTCV": Recipe(swin_unetr),
    "BraTS": Recipe(brats, four_channels),
    "BraTS, lazy": Recipe(brats, four_channels, lazy=True),
    "self-supervised": Recipe(self_supervised),
    "tiny 2D patches": Recipe(tiny_2d, micrograph, batch_size=32),
    "Auto3DSeg SegResNet": Recipe(segresnet, has_options=True),
    "SegResNet MRI": Recipe(segresnet_mri, has_options=True),
    "DynUNet": Recipe(dynunet, has_options=True),
    "COVID-19 baseline": Recipe(covid, has_options=True),
    "Shifts MS": Recipe(shifts_ms, has_options=True),
    "VISTA-2D": Recipe(vista_2d, micrograph, has_options=True, batch_size=8),
    "classifier": Recipe(classifier),
    "elastic patch": Recipe(elastic_patch),
    "rotated patch": Recipe(rotated_patch),
    "smooth fields": Recipe(smooth_fields),
    "cached whole": Recipe(cached_whole, batch_size=1),
}
