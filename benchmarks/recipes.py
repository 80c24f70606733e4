"""Whole public training recipes on all cores, from cached cases to batches, beside the fastest MONAI loader."""

from __future__ import annotations

import itertools
import os
import statistics
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from monai.data import CacheDataset, DataLoader, MetaTensor, ThreadDataLoader

import monai_fgbg as ours

from .measure import Row, milliseconds
from .recipe_steps import RECIPES, Recipe

ROUNDS, SECONDS_PER_TURN = 3, 2.0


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
    if workers := getattr(loader, "num_workers", 0):  # they go on until each has two batches ready
        time.sleep(2 * workers * taken / count)
    return 1000 * taken / count


def milliseconds_to_copy(batch: dict[str, Any]) -> float:
    """From one block of memory to another, on all threads."""
    pairs = [
        (value.as_tensor().clone(), value.as_tensor()) for value in batch.values() if isinstance(value, MetaTensor)
    ]
    return milliseconds(lambda: [target.copy_(source) for target, source in pairs])[0]


def rows_of(name: str, recipe: Recipe) -> Iterator[Row]:
    case, size = recipe.case(), recipe.batch_size

    # An epoch has 32 batches of one prepared case, so that MONAI's workers seldom start an epoch.
    def dataset() -> Any:
        cached = CacheDataset([case], recipe.chain(), copy_cache=False, progress=False)
        return torch.utils.data.Subset(cached, [0] * 32 * size)

    def ours_with(**options: Any) -> Any:
        return ours.PatchLoader([case], ours.accelerate(recipe.chain(), **options), size, steps=32, progress=False)

    workers = min(os.cpu_count() or 1, 8)
    peers: dict[str, Any] = {
        "`ThreadDataLoader`": ThreadDataLoader(dataset(), batch_size=size),
        f"`DataLoader`, {workers} workers": DataLoader(dataset(), workers, batch_size=size, persistent_workers=True),
    }
    # The workers are forked now. Later, a thread of another loader could hold a lock that they would never get.
    iter(peers[f"`DataLoader`, {workers} workers"])
    mine = {name: ours_with()}
    if recipe.has_options:
        mine[f"{name}, both options"] = ours_with(resample_once=True, fast_noise=True)
    loaders = peers | mine
    rounds = [{key: milliseconds_per_batch(loader) for key, loader in loaders.items()} for _ in range(ROUNDS)]
    times = {key: statistics.mean(each[key] for each in rounds) for key in loaders}
    fastest = min(peers, key=times.__getitem__)
    for work in mine:
        for peer in peers if name == "three flips" else [fastest]:
            yield Row(work, peer, times[peer], times[work])
    if times[fastest] < 3 * times[name] and case["image"].ndim == 4:  # where memory may be the limit
        yield Row(name, "a plain copy of the batch", milliseconds_to_copy(next(iter(mine[name]))), times[name])


def run() -> Iterator[Row]:
    for name, recipe in RECIPES.items():
        yield from rows_of(name, recipe)
