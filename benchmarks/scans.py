"""Building indices: time and size."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor

import monai_fgbg as ours

from .cases import KEYS, both_cases, ct, phantom, real_file
from .measure import Row, peak_megabytes, race


def run() -> Iterator[Row]:
    for name, case in both_cases():
        yield from _fgbg(name, case["label"], case["image"])
    if (path := real_file("ms_lesions/patient01_native_label.nii.gz")) is not None:
        label = mt.LoadImage(ensure_channel_first=True)(path)
        yield _size("lesion label", mt.FgBgToIndices()(label), ours.FgBgToIndices(compact=True)(label))

    image, label = (np.asfortranarray(phantom()[key].numpy()) for key in KEYS)
    yield from _dense_and_compact("Fortran-ordered phantom", label, image)
    for side, wrap in ((256, MetaTensor), (256, np.asarray), (64, MetaTensor), (64, np.asarray)):
        step = 512 // side
        small_image, small = (wrap(phantom()[key].numpy()[:, ::step, ::step, 100].copy()) for key in KEYS)
        yield from _dense_and_compact(f"{side}x{side} {type(small).__name__}", small, small_image)

    if (real := ct()) is not None:
        theirs = partial(mt.ClassesToIndices(118), real["label"])
        mine = partial(ours.ClassesToIndices(118, compact=True), real["label"])
        yield from race("compact scan of 118 classes, CT", mine, ("MONAI", theirs))
        yield _size("118 classes, CT", theirs(), mine())


def _fgbg(name: str, label: MetaTensor, image: MetaTensor) -> Iterator[Row]:
    theirs = partial(mt.FgBgToIndices(), label, image)
    compact = partial(ours.FgBgToIndices(compact=True), label, image)

    def read_once() -> Any:
        return [torch.sum(tensor.as_tensor()) for tensor in (label, image)]

    floors = [
        ("reading both once, one thread", lambda: (label.numpy().max(), image.numpy().max())),
        ("reading both once, all threads", read_once),
    ]
    yield from race(f"compact scan, {name}", compact, ("MONAI", theirs), *floors)
    yield from race(f"dense scan, {name}", partial(ours.FgBgToIndices(), label, image), ("MONAI", theirs))
    yield _size(name, theirs(), compact())
    allowed = label.numel() / 2e6
    yield Row(f"memory during a compact scan, {name}", "half a byte per voxel", allowed, peak_megabytes(compact), "MB")


def _dense_and_compact(name: str, label: Any, image: Any) -> Iterator[Row]:
    theirs = ("MONAI", partial(mt.FgBgToIndices(), label, image))
    for kind in ("dense", "compact"):
        mine = partial(ours.FgBgToIndices(compact=kind == "compact"), label, image)
        yield from race(f"{kind} scan, {name}", mine, theirs)


def _size(name: str, theirs: Any, mine: Any) -> Row:
    sizes = [sum(index.nbytes for index in indices) / 1e6 for indices in (theirs, mine)]
    return Row(f"index size, {name}", "MONAI", sizes[0], sizes[1], "MB")
