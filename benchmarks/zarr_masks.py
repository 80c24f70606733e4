"""Patches of 32^3 from a 256x224x160 Zarr array in 64^3 chunks, with and without a coarse mask."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import zarr

import monai_fgbg as ours

from .cases import phantom
from .measure import Row, milliseconds, skipped

PATCHES = 16


def run() -> Iterator[Row]:
    case = phantom((256, 224, 160))
    arrays = {"image": case["image"].numpy()[0], "mask": (case["image"].numpy()[0, ::4, ::4, ::4] > 0).astype(np.uint8)}
    with tempfile.TemporaryDirectory() as folder:
        paths = {key: os.path.join(folder, f"{key}.zarr") for key in arrays}
        for key, array in arrays.items():
            zarr.create(array.shape, chunks=(64,) * 3, dtype=array.dtype, store=paths[key], zarr_format=2)[...] = array
        indexed = ours.FgBgToIndicesd("mask", compact=True, reference_key="image")(ours.ToVolumed(list(paths))(paths))
        image, indices = indexed["image"], (indexed["mask_fg_indices"], indexed["mask_bg_indices"])
        masked, anywhere = (
            ours.RandCropByPosNegLabel(32, pos=pos, neg=0, uniform=1 - pos, num_samples=PATCHES) for pos in (1, 0)
        )
        times = milliseconds(*(partial(crop, image, None, None, *indices) for crop in (masked, anywhere)))
        work, mine = "one Zarr patch with a mask", times[0] / PATCHES
        yield Row(work, "ours without a mask", times[1] / PATCHES, mine)

        if python := os.environ.get("ZARRDATASET_PYTHON"):
            script = Path(__file__).with_name("zarrdataset_peer.py")
            with_mask, without = map(float, subprocess.check_output([python, script, *paths.values()]).split())
            yield Row(work, "zarrdataset with a mask", with_mask, mine)
            yield Row(work, "zarrdataset without", without, mine)
        else:
            skipped("zarrdataset", "ZARRDATASET_PYTHON does not name the interpreter of its environment")
