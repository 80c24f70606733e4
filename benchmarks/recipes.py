"""Whole public training recipes on all cores, from cached cases to batches, beside the fastest MONAI loader."""

from __future__ import annotations

import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import monai.transforms as mt
import torch
from monai.data import CacheDataset, DataLoader, MetaTensor, ThreadDataLoader

import monai_fgbg as ours

from .cases import INDEX_KEYS, KEYS, PATCH, Case, ct, phantom
from .measure import Row

MODES = ("bilinear", "nearest")
BATCH_SIZE, ROUNDS, SECONDS_PER_TURN = 2, 3, 2.0


class Recipe(NamedTuple):
    """`steps` begin after the preprocessing. MONAI is given cached indices wherever its chain allows them."""

    steps: Callable[[], list[Any]]
    resample_once: bool = False


def flips(probability: float) -> list[Any]:
    return [mt.RandFlipd(KEYS, probability, axis) for axis in range(3)]


def pos_neg(count: int) -> list[Any]:
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", PATCH, num_samples=count, **INDEX_KEYS)
    return [mt.FgBgToIndicesd("label", image_key="image"), crop]


def spleen() -> list[Any]:
    return [*pos_neg(4), mt.RandShiftIntensityd("image", 0.1, prob=0.5)]


def swin_unetr() -> list[Any]:
    return [*pos_neg(4), *flips(0.1), mt.RandRotate90d(KEYS, 0.1, 3), mt.RandShiftIntensityd("image", 0.1, prob=0.5)]


def segresnet() -> list[Any]:
    ranges: Any = {"rotate_range": (0.26,) * 3, "scale_range": (0.2,) * 3}
    return [
        mt.SpatialPadd(KEYS, PATCH),
        mt.ClassesToIndicesd("label", num_classes=118, max_samples_per_class=3000),
        mt.RandCropByLabelClassesd(KEYS, "label", PATCH, None, 118, 4, indices_key="label_cls_indices", warn=False),
        mt.RandAffined(KEYS, PATCH, 0.2, mode=MODES, padding_mode="border", cache_grid=True, **ranges),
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


RECIPES = {
    "three flips": Recipe(lambda: [*pos_neg(4), *flips(0.5)]),
    "spleen bundle": Recipe(spleen),
    "Swin UNETR on BTCV": Recipe(swin_unetr),
    "Auto3DSeg SegResNet": Recipe(segresnet, resample_once=True),
    "DynUNet": Recipe(dynunet, resample_once=True),
    "COVID-19 baseline": Recipe(covid, resample_once=True),
    "BraTS": Recipe(brats),
}


def four_channels() -> Case:
    """A phantom of the size of a BraTS case, with four sequences and three label channels."""
    image, label = (phantom((240, 240, 155))[key].as_tensor() for key in KEYS)
    stacks = [image * factor for factor in range(1, 5)], [(label > 0), (label == 1), (label == 2)]
    return {key: MetaTensor(torch.cat(stack).float()) for key, stack in zip(KEYS, stacks)}


def milliseconds_per_batch(loader: Iterable[Any]) -> float:
    """The mean, since random steps make batches unequal. What was prefetched before the clock started is left out."""
    earlier_threads = set(threading.enumerate())
    batches = (batch for _ in itertools.count() for batch in loader)
    for _ in range(3):
        next(batches)
    count, start = 0, time.perf_counter()
    while (taken := time.perf_counter() - start) < SECONDS_PER_TURN or (count < 20 and taken < 4 * SECONDS_PER_TURN):
        next(batches)
        count += 1
    batches.close()
    for thread in set(threading.enumerate()) - earlier_threads:  # ThreadDataLoader's may still be at work
        if not thread.name.startswith("monai_fgbg"):  # our pool for scans stays
            thread.join(5)
    return 1000 * taken / count


def rows_of(name: str, recipe: Recipe, case: Case) -> Iterator[Row]:
    # Sixty-four cases to an epoch, which are all one prepared case, so that MONAI's workers seldom start an epoch.
    def dataset() -> Any:
        cached = CacheDataset([case], mt.Compose(recipe.steps()), copy_cache=False, progress=False)
        return torch.utils.data.Subset(cached, [0] * 64)

    workers = min(os.cpu_count() or 1, 8)
    peers: dict[str, Any] = {
        "`ThreadDataLoader`": ThreadDataLoader(dataset(), batch_size=BATCH_SIZE),
        f"`DataLoader`, {workers} workers": DataLoader(
            dataset(), workers, batch_size=BATCH_SIZE, persistent_workers=True
        ),
    }
    # The workers are forked now. Later, a thread of another loader could hold a lock that they would never get.
    iter(peers[f"`DataLoader`, {workers} workers"])
    mine = {
        once: ours.PatchLoader(
            [case], ours.accelerate(recipe.steps(), resample_once=once), BATCH_SIZE, steps=32, progress=False
        )
        for once in {False, recipe.resample_once}
    }
    loaders: dict[Any, Any] = peers | mine
    rounds = [{key: milliseconds_per_batch(loader) for key, loader in loaders.items()} for _ in range(ROUNDS)]
    times = {key: statistics.mean(each[key] for each in rounds) for key in loaders}
    fastest = min(peers, key=times.__getitem__)
    for once in mine:
        for peer in peers if name == "three flips" else [fastest]:
            yield Row(name + ", `resample_once`" * once, peer, times[peer], times[once])


def run() -> Iterator[Row]:
    case = ct() or phantom((243, 191, 168))
    for name, recipe in RECIPES.items():
        yield from rows_of(name, recipe, four_channels() if name == "BraTS" else case)
