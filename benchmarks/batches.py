"""Whole batches from memory: 4 fetches of 4 patches of 96^3, two keys, collated."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import monai.transforms as mt
import torch
from monai.data import CacheDataset, list_data_collate

import monai_fgbg as ours

from .cases import KEYS, PATCH, Case, both_cases, pos_neg_cropper, pos_neg_indexer, without_metadata
from .measure import Job, Row, metadata, race

FETCHES = 4


def batch_job(dataset: Any, collate: Any) -> Job:
    return lambda: collate([dataset[0] for _ in range(FETCHES)])


def monai_job(case: Case, **options: Any) -> Job:
    chain = mt.Compose([pos_neg_indexer(mt), pos_neg_cropper(mt)])
    return batch_job(CacheDataset([case], chain, progress=False, **options), list_data_collate)


def our_job(case: Case, *steps: Any, copy: bool | None = None, collate: Any = None, **options: Any) -> Job:
    chain = mt.Compose([pos_neg_indexer(ours, compact=True), *steps, pos_neg_cropper(ours, copy=copy)])
    return batch_job(CacheDataset([case], chain, progress=False, **options), collate or ours.PatchCollate())


def copy_job(case: Case) -> Job:
    """The floor: patches at centers drawn beforehand, copied into the same two tensors every time."""
    source = {key: case[key].contiguous() for key in KEYS}
    with metadata(False):
        indexed = pos_neg_indexer(ours, compact=True)(source)
        samples = [sample for _ in range(64 * FETCHES) for sample in pos_neg_cropper(ours, copy=False)(indexed)]
    batch = {key: torch.empty(4 * FETCHES, 1, *PATCH).unbind() for key in KEYS}

    def copy() -> None:
        samples[:] = samples[4 * FETCHES :] + samples[: 4 * FETCHES]  # other voxels each time, as in training
        for key, rows in batch.items():
            for row, sample in zip(rows, samples):
                row.copy_(sample[key])

    return copy


def run() -> Iterator[Row]:
    for name, case in both_cases():
        with metadata(False):
            bare = without_metadata(case)
            fast = ("MONAI's fast-training set-up", monai_job(bare, copy_cache=False))
            floor = ("a plain copy", copy_job(bare))
            yield from race(f"batch, no metadata, {name}", our_job(bare, copy=False, copy_cache=False), fast, floor)
        theirs = ("MONAI, `copy_cache=False`", monai_job(case, copy_cache=False))
        yield from race(f"batch, {name}", our_job(case, copy=False, copy_cache=False), theirs)
        yield from race(f"batch of copies, {name}", our_job(case, copy_cache=False), theirs)
        collated_by_monai = our_job(case, collate=list_data_collate, copy_cache=False)
        yield from race(f"batch of copies, MONAI's collation, {name}", collated_by_monai, theirs)
        defaults = ("CacheDataset's defaults", monai_job(case))
        yield from race(f"batch with `ToVolumed`, {name}", our_job(case, ours.ToVolumed(KEYS)), defaults)
