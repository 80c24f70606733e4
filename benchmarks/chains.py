"""Accelerated chains on one thread: from a cached case to a collated batch of 4 patches of 96^3, image and label."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import monai.transforms as mt
import nibabel
import numpy as np
import torch
from monai.data import CacheDataset, list_data_collate

import monai_fgbg as ours

from .cases import KEYS, PATCH, Case, ct, phantom, pos_neg_cropper, pos_neg_indexer
from .measure import Job, Row, race
from .peers import available

MODES = ("bilinear", "nearest")
NEAREST_LABEL = {"label": {"mode": "nearest"}}


def rotation() -> Any:
    return mt.RandAffined(
        KEYS, prob=1, rotate_range=(0.5,) * 3, scale_range=(0.2,) * 3, mode=MODES, padding_mode="border"
    )


def flips() -> list[Any]:
    turn = [mt.RandRotate90d(KEYS, 1), mt.RandShiftIntensityd("image", 0.1, prob=1)]
    return [*(mt.RandFlipd(KEYS, 0.5, axis) for axis in range(3)), *turn]


def fetch_job(case: Case, chain: mt.Compose, collate: Any = list_data_collate) -> Job:
    dataset = CacheDataset([case], chain, copy_cache=False, progress=False)
    return lambda: collate([dataset[0]])


def after_the_crop(*steps: Any, **options: Any) -> mt.Compose:
    return mt.Compose([pos_neg_indexer(mt), pos_neg_cropper(mt), *steps], **options)


def our_job(case: Case, chain: mt.Compose, resample_once: bool = True) -> Job:
    return fetch_job(case, ours.accelerate(chain, resample_once=resample_once), ours.PatchCollate())


def batchgenerators_job(case: Case) -> Job:
    """As in nnU-Net: a larger box is cut first, so that the corners of the patch hold anatomy."""
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

    options = {"p_rotation": 1, "rotation": (-0.5, 0.5), "p_scaling": 1, "scaling": (0.8, 1.2)}
    warp = SpatialTransform(PATCH, 0, False, bg_style_seg_sampling=False, mode_seg="nearest", **options)
    indexed = pos_neg_indexer(ours, compact=True)(case | {"label": case["label"].to(torch.int16)})
    crop = pos_neg_cropper(ours)
    crop.cropper.spatial_size = 144

    def batch() -> Any:
        patches = [
            warp(image=each["image"].as_tensor(), segmentation=each["label"].as_tensor()) for each in crop(indexed)
        ]
        return [torch.stack([patch[key] for patch in patches]) for key in ("image", "segmentation")]

    return batch


def run() -> Iterator[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield from _rows()
    finally:
        torch.set_num_threads(threads)


def _rows() -> Iterator[Row]:
    if (case := ct()) is not None:
        peers = [
            ("MONAI", fetch_job(case, after_the_crop(rotation()))),
            ("MONAI, lazy", fetch_job(case, after_the_crop(rotation(), lazy=True, overrides=NEAREST_LABEL))),
            *available("batchgeneratorsv2", lambda: batchgenerators_job(case)),
        ]
        yield from race("rotated and scaled, CT", our_job(case, after_the_crop(rotation()), False), peers[0])
        yield from race("rotated and scaled, `resample_once`, CT", our_job(case, after_the_crop(rotation())), *peers)
        mine, theirs = our_job(case, after_the_crop(*flips()), False), fetch_job(case, after_the_crop(*flips()))
        yield from race("three flips, a quarter turn and a shift, CT", mine, ("MONAI", theirs))

    before = mt.Compose([rotation(), pos_neg_cropper(mt, cached=False)])
    mine = our_job(phantom(), before)
    yield from race(
        "an affine before the crop, `resample_once`, phantom", mine, ("MONAI", fetch_job(phantom(), before)), rounds=2
    )

    with tempfile.TemporaryDirectory() as folder:
        files = {key: str(Path(folder, f"{key}.nii")) for key in KEYS}
        for key, dtype in zip(KEYS, (np.int16, np.uint8)):
            voxels = (phantom()[key].numpy()[0] * (200 if key == "image" else 1)).astype(dtype)
            nibabel.save(nibabel.Nifti1Image(voxels, np.diag([0.8, 0.8, 2.5, 1])), files[key])
        steps = [mt.Spacingd(KEYS, (1.5, 1.5, 2.0), mode=MODES), pos_neg_cropper(mt, cached=False)]
        loading = mt.Compose([mt.LoadImaged(KEYS, ensure_channel_first=True), *steps])
        direct = mt.Compose([ours.ToVolumed(KEYS), *steps])
        peer = ("MONAI, loading and resampling", lambda: list_data_collate([loading(files)]))
        mine, fast = our_job(files, direct), ours.accelerate(direct, resample_once=True)
        yield from race("at a new spacing from a .nii, cached index, phantom", mine, peer, rounds=3)
        yield from race("the same with nothing cached", lambda: ours.PatchCollate()([fast(files)]), peer, rounds=3)
