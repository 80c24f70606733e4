"""Scans and crops of volumes that are on a GPU. Each job is timed until the device has finished it."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import monai.transforms as mt
import torch

import monai_fgbg as ours

from . import chains
from .batches import monai_job, our_job
from .cases import KEYS, PATCH, Case, ct, phantom, pos_neg_cropper, pos_neg_indexer, without_metadata
from .measure import Job, Row, metadata, race, skipped
from .regions import cells


def finished(job: Job) -> Job:
    def run_and_wait() -> None:
        job()
        torch.cuda.synchronize()

    return run_and_wait


def against_monai(work: str, mine: Job, theirs: Job) -> list[Row]:
    return race(work, finished(mine), ("MONAI", finished(theirs)))


def _augmented(case: Case, device: str) -> Iterator[Row]:
    def sixteen(*steps: Any) -> mt.Compose:
        chain = chains.after_the_crop(*steps)
        chain.transforms[1].cropper.num_samples = 16
        return chain

    def grid_sample() -> Any:
        grid = torch.nn.functional.affine_grid(matrices, [16, 1, *PATCH], align_corners=False)
        volumes = (case[key].expand(16, -1, -1, -1, -1) for key in KEYS)
        return [torch.nn.functional.grid_sample(v, grid, m, "border", False) for v, m in zip(volumes, chains.MODES)]

    matrices = 0.4 * torch.eye(3, 4, device="cuda") + 0.1 * torch.randn(16, 3, 4, device="cuda")
    with metadata(False):
        for work, steps in (("rotated", [chains.rotation()]), ("flipped", chains.flips())):
            peers = [("MONAI", finished(chains.fetch_job(case, sixteen(*steps))))]
            peers += [("a batched `grid_sample`", finished(grid_sample))] * (work == "rotated")
            loader = ours.PatchLoader(
                [{key: value.cpu() for key, value in case.items()}],
                ours.accelerate(sixteen(*steps), resample_once=True),
                device="cuda",
                steps=10**6,
                progress=False,
            )
            yield from race(f"the next {work} batch of `PatchLoader`", finished(partial(next, iter(loader))), peers[0])
            yield from race(f"{work} batch of 16 on {device}", finished(chains.our_job(case, sixteen(*steps))), *peers)


def _regions(device: str) -> Iterator[Row]:
    label, image = (torch.from_numpy(array).cuda() for array in cells(500_000))
    if importlib.util.find_spec("cupy") is None:
        skipped("region_table beside CuPy", "cupy is not installed")
        return
    cupy = importlib.import_module("cupy")

    def bincounts() -> list[Any]:
        """Areas, centroids and means. Ours also has the bounding boxes."""
        ids = cupy.asarray(label).ravel()
        area = cupy.bincount(ids)
        values = (*cupy.indices(label.shape[1:]), cupy.asarray(image))
        return [area.get(), *((cupy.bincount(ids, each.ravel()) / area).get() for each in values)]

    work = f"region_table, 500,000 cells on {device}"
    yield from race(work, finished(partial(ours.region_table, label, image)), ("CuPy's `bincount`", bincounts))


def run() -> Iterator[Row]:
    if not torch.cuda.is_available():
        skipped("the GPU rows", "there is no CUDA device")
        return
    device = torch.cuda.get_device_name()
    for shape in ((256, 224, 160), (512, 512, 200)):
        name = f"{'x'.join(map(str, shape))} phantom on {device}"
        case = {key: value.cuda() for key, value in phantom(shape).items()}
        for kind in ("dense", "compact"):
            indexer = pos_neg_indexer(ours, compact=kind == "compact")
            yield from against_monai(f"{kind} scan, {name}", partial(indexer, case), partial(pos_neg_indexer(mt), case))
        crops = partial(pos_neg_cropper(ours), indexer(case)), partial(pos_neg_cropper(mt), pos_neg_indexer(mt)(case))
        yield from against_monai(f"4 crops, compact indices, {name}", *crops)
        with metadata(False):
            batches = [job(without_metadata(case), copy_cache=False) for job in (our_job, monai_job)]
            yield from against_monai(f"batch, no metadata, {name}", *batches)
    yield from _augmented({key: value.as_tensor().cuda() for key, value in phantom((256, 224, 160)).items()}, device)
    yield from _regions(device)
    if (real := ct()) is not None:
        label = real["label"].cuda()
        for kind in ("dense", "compact"):
            scans = ours.ClassesToIndices(118, compact=kind == "compact"), mt.ClassesToIndices(118)
            yield from against_monai(f"{kind} scan of 118 classes, CT on {device}", *(partial(s, label) for s in scans))
