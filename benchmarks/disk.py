"""Patches from disk. The page cache is warm unless a row says otherwise."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import PersistentDataset, list_data_collate

import monai_fgbg as ours
from monai_fgbg.volumes.formats import mapped

from .cases import KEYS, Case, phantom, pos_neg_cropper, pos_neg_indexer
from .measure import Job, Row, peak_megabytes, race, skipped


def saved(case: Case, folder: Path) -> list[Case]:
    folder.mkdir()
    for key in KEYS:
        np.save(folder / f"{key}.npy", case[key].numpy()[0])
    return [{key: str(folder / f"{key}.npy") for key in KEYS}]


def chain(module: Any, **options: Any) -> mt.Compose:
    load = mt.LoadImaged(KEYS, ensure_channel_first=True)
    return mt.Compose([load, pos_neg_indexer(module, **options), pos_neg_cropper(module)])


def patch_cache(files: list[Case], folder: Path, **options: Any) -> ours.PatchCacheDataset:
    dataset = ours.PatchCacheDataset(files, chain(ours, compact=True), folder, **options)
    dataset.prepare(progress=False)
    return dataset


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def reopening(dataset: Any) -> Job:
    """A fetch as it is among thousands of cases, when the entry is no longer open."""

    def fetch() -> Any:
        mapped.open_map.cache_clear()
        return dataset[0]

    return fetch


def cold(job: Job, folder: Path) -> Job:
    """`job` after the files in `folder` are dropped from the page cache; dropping them is timed too."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    os.sync()

    def run_cold() -> Any:
        mapped.open_map.cache_clear()  # mapped pages would stay
        for path in files:
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return job()

    return run_cold


def precut_job(dataset: Any, folder: Path) -> Job:
    """Loads 4 of 32 patches that were saved as .npy beforehand."""
    folder.mkdir()
    names = []
    for number, sample in enumerate(sample for _ in range(8) for sample in dataset[0]):
        names.append([folder / f"{key}{number}.npy" for key in KEYS])
        for key, name in zip(KEYS, names[-1]):
            np.save(name, sample[key].numpy())
    turns = itertools.cycle(names)
    return lambda: [[torch.from_numpy(np.load(name)) for name in next(turns)] for _ in range(4)]


def _many_cases(folder: Path) -> Iterator[Row]:
    """Small cases with an index of 118 classes, so that the fixed cost of a fetch shows. Their entries are links."""
    label = (np.arange(32**3) // 61 % 118).reshape(1, 32, 32, 32).astype(np.float32)
    crop = ours.RandCropByLabelClassesd(KEYS, "label", 16, num_samples=4, indices_key="label_cls_indices")
    steps = [Constant(dict.fromkeys(KEYS, label)), ours.ClassesToIndicesd("label", num_classes=118, compact=True), crop]
    random, jobs = np.random.default_rng(0), []
    for count in (100_000, 100, 60):
        dataset = ours.PatchCacheDataset([{"case": number} for number in range(count)], steps, folder)
        front = dataset._front
        paths = [front.store.path(front.recipe.entry_key(front.cases.case(item))) for item in dataset.data]
        for number, path in enumerate(paths):
            if number % 100 == 0:
                dataset[number]
            elif not os.path.exists(path):
                os.link(paths[number - number % 100], path)
        jobs.append(lambda dataset=dataset: dataset[int(random.integers(len(dataset)))])
    peers = ("ours at 100 cases", jobs[1]), ("ours at 60 cases", jobs[2])
    yield from race("fetch at 100,000 cases of 118 classes", jobs[0], *peers)


class Constant(mt.Transform):
    def __init__(self, case: Case) -> None:
        self.case = case

    def __call__(self, _: Any) -> Case:
        return self.case


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        files = saved(phantom(), root / "source")
        dataset, collate = patch_cache(files, root / "raw"), ours.PatchCollate()
        packed = patch_cache(files, root / "packed", compression="blosc2")
        persistent = PersistentDataset(files, chain(mt), root / "persistent")
        peer = ("PersistentDataset", lambda: list_data_collate([persistent[0]]))
        yield from race("4 patches from disk, collated, phantom", lambda: collate([dataset[0]]), peer)
        yield from race("the same with Blosc2", lambda: collate([packed[0]]), peer)
        for title, folder in (("cache size, phantom", "raw"), ("the same with Blosc2", "packed")):
            yield Row(title, "PersistentDataset", megabytes(root / "persistent"), megabytes(root / folder), "MB")

        precut = precut_job(dataset, root / "precut")
        yield from race("fetch of 4 patches, phantom", lambda: dataset[0], ("pre-cut .npy", precut))
        yield from race("the same, reopening the entry", reopening(dataset), ("pre-cut .npy", precut))
        if hasattr(os, "posix_fadvise"):
            peers = [
                ("pre-cut .npy", cold(precut, root / "precut")),
                ("PersistentDataset", cold(lambda: persistent[0], root / "persistent")),
            ]
            yield from race("the same, cold page cache", cold(reopening(dataset), root / "raw"), *peers)
        else:
            skipped("the cold page cache", "this system cannot drop a file from it")

        in_memory = partial(pos_neg_cropper(ours, copy=True), pos_neg_indexer(ours, compact=True)(phantom()))
        yield from race("fetch of 4 patches, phantom", lambda: dataset[0], ("copied patches from memory", in_memory))
        yield from _many_cases(root / "many")

        tenth = patch_cache(saved(phantom((229, 229, 100)), root / "tenth"), root / "raw")
        peer_name = "ours on a tenth of the voxels"
        yield from race("fetch of 4 patches, phantom", lambda: dataset[0], (peer_name, lambda: tenth[0]))
        peaks = [peak_megabytes(reopening(each)) for each in (tenth, dataset)]
        yield Row("private memory of that fetch", peer_name, peaks[0], peaks[1], "MB")
