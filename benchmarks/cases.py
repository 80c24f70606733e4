"""The inputs of the benchmarks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import monai.transforms as mt

from monai_fgbg.cli.phantom import ct_phantom

from .measure import skipped

Case = dict[Any, Any]

KEYS = ("image", "label")
INDEX_KEYS: dict[str, Any] = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
PATCH = (96, 96, 96)


def real_file(name: str) -> Path | None:
    folder = os.environ.get("MONAI_FGBG_DATA")
    if not folder:
        skipped(name, "MONAI_FGBG_DATA is not set")
    return Path(folder, name) if folder else None


def spleen_recipe() -> list[Any]:
    return [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.Orientationd(KEYS, "RAS"),
        mt.Spacingd(KEYS, (1.5, 1.5, 2.0), mode=("bilinear", "nearest")),
        mt.ScaleIntensityRanged("image", -57, 164, 0.0, 1.0, clip=True),
        mt.CropForegroundd(KEYS, "image", allow_smaller=True),
    ]


@cache
def ct() -> Case | None:
    """abdomen_ct after the spleen recipe: 243x191x168."""
    folder = real_file("abdomen_ct")
    return None if folder is None else mt.Compose(spleen_recipe())({key: folder / f"{key}.nii.gz" for key in KEYS})


@cache
def phantom(shape: tuple[int, ...] = (512, 512, 200)) -> Case:
    """A generated CT in the spleen window."""
    image, label = ct_phantom(shape)
    return {"image": mt.ScaleIntensityRange(-57, 164, 0.0, 1.0, clip=True)(image), "label": label}


def both_cases() -> Iterator[tuple[str, Case]]:
    if (case := ct()) is not None:
        yield "CT", case
    yield "phantom", phantom()


def without_metadata(case: Case) -> Case:
    return {key: value.as_tensor() if hasattr(value, "as_tensor") else value for key, value in case.items()}


def pos_neg_cropper(module: Any, cached: bool = True, **options: Any) -> Any:
    """4 crops of 96^3 from both keys, with MONAI's transform or ours."""
    keys = INDEX_KEYS if cached else {}
    return module.RandCropByPosNegLabeld(KEYS, "label", PATCH, num_samples=4, image_key="image", **keys, **options)


def pos_neg_indexer(module: Any, **options: Any) -> Any:
    return module.FgBgToIndicesd("label", image_key="image", **options)
