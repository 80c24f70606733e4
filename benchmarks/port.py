"""Scripts with two words changed, beside the same scripts in plain MONAI, on a CT of the size that users have."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import monai.transforms as mt
from monai.data import CacheDataset, DataLoader, Dataset

import monai_fgbg as ours

from .cases import KEYS, Case
from .measure import Row
from .preparation import ct_front, write_ct

CASES, WORKERS, ROUNDS = 4, min(os.cpu_count() or 1, 4), 2
WORDS = (mt.Compose, DataLoader), (ours.accelerate, ours.PatchLoader)


def spleen_chain(*users_steps: Any, at: int = 2) -> list[Any]:
    front = ct_front(-57, 164)
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", (96, 96, 96), num_samples=4, image_key="image")
    return [*front[:at], *users_steps, *front[at:], crop]


def milliseconds_to_prepare(cases: list[Case], compose: Any, loader: Any) -> float:
    """As in the spleen tutorial: from the files until the loader is made."""
    start = time.perf_counter()
    dataset = CacheDataset(cases, compose(spleen_chain()), num_workers=WORKERS, progress=False)
    loader(dataset, batch_size=2, shuffle=True, num_workers=WORKERS)
    return 1000 * (time.perf_counter() - start) / len(cases)


def milliseconds_per_case(batches: Any) -> float:
    start = time.perf_counter()
    for _ in batches:
        pass
    return 1000 * (time.perf_counter() - start) / CASES


def read_with_monai(case: Case) -> Any:
    """It stands for a user's own reader."""
    return mt.LoadImaged(KEYS)(case)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        cases = [write_ct(Path(scratch))] * CASES
        ours.accelerate(spleen_chain())(cases[0])  # kernels are loaded
        rounds = [[milliseconds_to_prepare(cases, *words) for words in WORDS] for _ in range(ROUNDS)]
        yield Row("the spleen tutorial, to prepare a case", "MONAI", *map(min, zip(*rounds)))
        clip = mt.Lambdad("image", lambda image: image.clamp(-1000, 1000))
        for work, steps in (
            ("a user's step after loading", spleen_chain(clip)),
            ("a user's step before the crop", spleen_chain(clip, at=6)),
            ("a user's step that loads", [mt.Lambda(read_with_monai), *spleen_chain()[1:]]),
        ):
            loaders = [
                loader(Dataset(cases, compose(steps)), shuffle=True, num_workers=WORKERS) for compose, loader in WORDS
            ]
            rounds = [list(map(milliseconds_per_case, loaders)) for _ in range(ROUNDS)]
            yield Row(f"a plain `Dataset` with {work}", f"`DataLoader`, {WORKERS} workers", *map(min, zip(*rounds)))
