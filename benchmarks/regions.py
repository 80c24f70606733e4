"""Region statistics, and sampling by region and by patch content."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
from skimage import measure, segmentation

import monai_fgbg as ours

from .cases import phantom, real_file
from .measure import Row, milliseconds, peak_megabytes, race

PIXELS_PER_CELL = 20


def cells(count: int) -> tuple[np.ndarray, np.ndarray]:
    """An int32 label of `count` touching cells grown from scattered seeds, and an image."""
    random = np.random.default_rng(0)
    side = math.isqrt(count * PIXELS_PER_CELL)
    seeds = np.zeros(side * side, np.int32)
    seeds[np.sort(random.choice(side * side, count, replace=False))] = np.arange(1, count + 1)
    label = segmentation.expand_labels(seeds.reshape(side, side), side)
    return label[None], random.random((1, side, side), np.float32)


def scattered(classes: int) -> np.ndarray:
    """Each class has 25 squares of 4x4 pixels, anywhere in the label."""
    side = math.isqrt(25 * classes)
    return np.random.default_rng(0).integers(classes, size=(1, side, side), dtype=np.int32).repeat(4, 1).repeat(4, 2)


def run() -> Iterator[Row]:
    few, some, many = cells(100), cells(40_000), cells(500_000)
    columns = ("label", "area", "centroid", "bbox", "intensity_mean")
    theirs = partial(measure.regionprops_table, some[0][0], some[1][0], columns)
    yield from race("region_table, 40,000 cells", partial(ours.region_table, *some), ("scikit-image", theirs))
    more = ("mean", "min", "max", "std")
    theirs = partial(
        measure.regionprops_table, some[0][0], some[1][0], (*columns[:4], *(f"intensity_{n}" for n in more))
    )
    mine = partial(ours.region_table, *some, intensity=more)
    yield from race("the same with minimum, maximum and deviation", mine, ("scikit-image", theirs), rounds=3)
    short, long = milliseconds(*(partial(ours.region_table, *case) for case in (some, many)))
    yield Row("region_table, 500,000 cells", "12.5 times ours at 40,000", 12.5 * short, long)
    peak = peak_megabytes(partial(ours.region_table, *many))
    yield Row("memory of region_table, 500,000 cells", "twice the label", 2 * many[0].nbytes / 1e6, peak, "MB")

    scans = (partial(ours.map_classes_to_indices, scattered(count), count, compact=True) for count in (6_000, 60_000))
    short, long = milliseconds(*scans)
    yield Row("compact scan of 60,000 scattered classes", "10 times ours at a tenth the size", 10 * short, long)

    crop = ours.RandCropByRegions(16, neg=0, num_samples=4, size_power=0.5, min_size=3)
    for label, _ in (few, many):
        label[0, 0, 0] = 0  # some background, or each draw would warn
    draws = [partial(crop.randomize, label, *ours.RegionsToIndices(connected=False)(label)) for label, _ in (many, few)]
    yield from race("4 draws from 500,000 cached regions", draws[0], ("ours at 100 regions", draws[1]))

    label = phantom((320, 320, 200))["label"]
    large, small = (partial(ours.PatchContentToIndices(size), label) for size in (96, 8))
    yield from race("patch content scan for 96^3, 320x320x200", large, ("ours for 8^3", small))

    if (path := real_file("ms_lesions/patient19_label.nii.gz")) is not None:
        label = mt.LoadImage(ensure_channel_first=True)(path)
        mask = label[0].numpy() > 0
        lesions = measure.label(mask)
        reached = []
        for cropper in (ours.RandCropByRegions, mt.RandCropByPosNegLabel):
            sampler: Any = cropper(1, neg=0, num_samples=500).set_random_state(0)
            sampler.randomize(label)
            reached.append(len(set(lesions[tuple(np.transpose(sampler.centers))])))
        work = f"not reached by 500 centers drawn by region, of {lesions.max()}"
        yield Row(work, "MONAI, by voxel", lesions.max() - reached[1], lesions.max() - reached[0], "lesions")
