"""Drawing centers and cutting patches from memory. Both sides give views; `batches` times the copies."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np

import monai_fgbg as ours

from .cases import KEYS, PATCH, Case, both_cases, ct, phantom, pos_neg_cropper, pos_neg_indexer, without_metadata
from .measure import Row, metadata, race


def _views(module: Any) -> dict[str, Any]:
    return {"copy": False} if module is ours else {}


def run() -> Iterator[Row]:
    for name, case in both_cases():
        yield from _pos_neg(name, case)

    small = {key: phantom()[key][:, ::4, ::4, 100].contiguous() for key in KEYS}
    mine, theirs = (
        partial(module.RandCropByPosNegLabeld(KEYS, "label", 32, **_views(module)), small) for module in (ours, mt)
    )
    yield from race("1 crop, no cached indices, 128x128", mine, ("MONAI", theirs))

    if (real := ct()) is not None:
        mine, theirs = (
            partial(
                module.RandCropByLabelClassesd(
                    KEYS, "label", PATCH, None, 118, 4, indices_key="label_cls_indices", warn=False, **_views(module)
                ),
                module.ClassesToIndicesd("label", num_classes=118, **options)(real),
            )
            for module, options in ((ours, {"compact": True}), (mt, {}))
        )
        yield from race("4 class crops, compact indices, CT", mine, ("MONAI", theirs))
        mine, theirs = (
            partial(
                module.RandCropByLabelClassesd(KEYS, "label", PATCH, None, 118, 4, warn=False, **_views(module)), real
            )
            for module in (ours, mt)
        )
        yield from race("4 class crops, no cached indices, CT", mine, ("MONAI", theirs))

    for name, case in both_cases():
        mine, theirs = (
            partial(module.RandSpatialCropSamplesd(KEYS, PATCH, 4, **_views(module)), case) for module in (ours, mt)
        )
        yield from race(f"4 uniform crops, {name}", mine, ("MONAI", theirs))

    weighted = phantom((320, 320, 200))
    mine, theirs = (
        partial(module.RandWeightedCropd(KEYS, "image", PATCH, 4, **_views(module)), weighted) for module in (ours, mt)
    )
    yield from race("4 weighted crops, 320x320x200 phantom", mine, ("MONAI", theirs))


def _pos_neg(name: str, case: Case) -> Iterator[Row]:
    for tracked, work in ((True, "4 crops"), (False, "4 crops, no metadata")):
        with metadata(tracked):
            source = case if tracked else without_metadata(case)
            theirs = ("MONAI", partial(pos_neg_cropper(mt), pos_neg_indexer(mt)(source)))
            for kind in ("compact", "dense"):
                indexed = pos_neg_indexer(ours, compact=kind == "compact")(source)
                yield from race(
                    f"{work}, {kind} indices, {name}", partial(pos_neg_cropper(ours, copy=False), indexed), theirs
                )
    mine, monai = (partial(pos_neg_cropper(module, cached=False, **_views(module)), case) for module in (ours, mt))
    yield from race(f"4 crops, no cached indices, {name}", mine, ("MONAI", monai))

    indices = mt.FgBgToIndices()(case["label"].numpy(), case["image"].numpy())
    arguments = (PATCH, 1000, 0.5, tuple(case["label"].shape[1:]), *indices, np.random.RandomState(0))
    mine, monai = (partial(module.generate_pos_neg_label_crop_centers, *arguments) for module in (ours, mt.utils))
    yield from race(f"1,000 centers from NumPy indices, {name}", mine, ("MONAI", monai))
