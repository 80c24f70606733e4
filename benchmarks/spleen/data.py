"""The cases, and the loaders of each mode."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import monai.transforms as mt
import torch
from monai.data import CacheDataset, ThreadDataLoader, list_data_collate

import monai_fgbg
from monai_fgbg.cli.datalist import read_datalist
from monai_fgbg.cli.folders import cases_in_folders

from ..cases import INDEX_KEYS, KEYS, Case
from ..preparation import write_ct
from .settings import Settings

BATCH_CASES, CROPS_PER_CASE = 4, 4


def find_cases(folder: Path) -> list[Case]:
    """The labeled cases of a Decathlon folder, of image and label subfolders, or of one image and label pair."""
    if (folder / "dataset.json").exists():
        found = read_datalist(folder).cases
    elif (folder / "image.nii.gz").exists():
        return [{key: str(folder / f"{key}.nii.gz") for key in KEYS}]
    else:
        suffix = "Tr" if (folder / "imagesTr").is_dir() else ""
        found = cases_in_folders(folder / f"images{suffix}", folder / f"labels{suffix}")
    if problems := [f"{case.title}: {case.problem}" for case in found if case.problem]:
        raise ValueError(f"{problems[0]}. Run monai-fgbg check on {folder}.")
    return [{"image": list(map(str, case.images)), "label": str(case.labels[0])} for case in found if case.labels]


def write_cases(folder: Path, count: int = 10) -> list[Case]:
    """CTs of 512x512x150, each in a folder of its own."""
    for number in range(count):
        (folder / str(number)).mkdir()
    return [write_ct(folder / str(number), number) for number in range(count)]


def split(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    """The last fifth is held out. A single case has to serve as both, and is repeated to fill a batch."""
    if len(cases) == 1:
        return list(cases) * BATCH_CASES, list(cases)
    held_out = max(len(cases) // 5, 1)
    return list(cases[:-held_out]), list(cases[-held_out:])


def composed(steps: list[Any], mode: str) -> mt.Compose:
    return monai_fgbg.accelerate(steps) if mode == "loader" else mt.Compose(steps)


def preprocessing(settings: Settings, keys: Sequence[str] = KEYS) -> list[Any]:
    """The fixed steps for the image, and for the label if that is among the `keys`."""
    scale: Any = mt.ScaleIntensityRangePercentilesd("image", 0.5, 99.5, 0.0, 1.0, clip=True)
    if settings.window:
        scale = mt.ScaleIntensityRanged("image", *settings.window, 0.0, 1.0, clip=True)
    only_first_classes = mt.ThresholdIntensityd("label", settings.classes, above=False)
    return [
        mt.LoadImaged(keys, ensure_channel_first=True),
        *[only_first_classes] * ("label" in keys),
        mt.Orientationd(keys, "RAS"),
        mt.Spacingd(keys, settings.spacing, mode=("bilinear", "nearest")[: len(keys)]),
        scale,
        mt.CropForegroundd(keys, "image", allow_smaller=True),
        mt.SpatialPadd(keys, settings.patch),
    ]


def to_device(device: str) -> mt.EnsureTyped:
    return mt.EnsureTyped(KEYS, device=torch.device(device), track_meta=False)


def augmentation() -> list[Any]:
    ranges: Any = {"rotate_range": (0.26,) * 3, "scale_range": (0.15,) * 3}
    return [
        mt.RandAffined(KEYS, prob=0.5, mode=("bilinear", "nearest"), padding_mode="border", **ranges),
        mt.RandFlipd(KEYS, 0.5, 0),
        mt.RandScaleIntensityd("image", 0.1, prob=0.5),
        mt.RandShiftIntensityd("image", 0.1, prob=0.5),
        mt.RandGaussianNoised("image", 0.2, std=0.05),
    ]


def training_loader(cases: Sequence[Case], mode: str, settings: Settings) -> Any:
    module: Any = mt if mode in ("monai", "loader") else monai_fgbg
    options = {"compact": True} if mode == "tuned" else {}
    steps = [
        *preprocessing(settings),
        to_device(settings.device),
        module.FgBgToIndicesd("label", image_key="image", **options),
        module.RandCropByPosNegLabeld(KEYS, "label", settings.patch, num_samples=CROPS_PER_CASE, **INDEX_KEYS),
        *(augmentation() if settings.augment else ()),
    ]
    dataset = CacheDataset(cases, composed(steps, mode), copy_cache=False, progress=False)
    if mode == "loader":
        return monai_fgbg.PatchLoader(dataset, batch_size=BATCH_CASES, shuffle=True, seed=settings.seed, progress=False)
    return ThreadDataLoader(
        dataset,
        batch_size=BATCH_CASES,
        shuffle=True,
        generator=torch.Generator().manual_seed(settings.seed),  # the loader's thread must not share the network's
        collate_fn=monai_fgbg.PatchCollate() if mode == "tuned" else list_data_collate,
    )
