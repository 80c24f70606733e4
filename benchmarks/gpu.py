"""Batches, scans and crops on a GPU. Each job is timed until the device has finished it."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import monai.transforms as mt
import torch

import monai_fgbg as ours
from monai_fgbg._core.threads import disable_helper_threads

from . import chains
from .cases import KEYS, Case, ct, phantom, pos_neg_indexer
from .host_time import META, batch_job, without_launches
from .measure import ROUNDS, Job, Row, race, skipped
from .recipe_steps import pos_neg, segresnet_mri
from .regions import cells


class Sizes(NamedTuple):
    volume: tuple[int, ...] = (256, 224, 160)
    large_volume: tuple[int, ...] = (512, 512, 200)
    patch: int = 96
    patches: int = 16
    rounds: int = ROUNDS


def finished(job: Job) -> Job:
    def run_and_wait() -> None:
        job()
        torch.cuda.synchronize()

    return run_and_wait


def recipes(sizes: Sizes) -> dict[str, list[Any]]:
    patch = (sizes.patch,) * 3
    return {
        "flipped": [*pos_neg(sizes.patches, patch), *chains.flips()],
        "rotated": [*pos_neg(sizes.patches, patch), chains.rotation()],
        "SegResNet MRI": segresnet_mri(sizes.patches, patch),
    }


def _batches(sizes: Sizes) -> Iterator[Row]:
    """MONAI has its volumes on the GPU, and its indices on the CPU, as its fast-training tutorial advises."""
    case: Case = phantom(sizes.volume)
    for name, steps in recipes(sizes).items():
        first_random = next(at for at, step in enumerate(steps) if isinstance(step, mt.Randomizable))
        on_gpu = mt.Compose([*steps[:first_random], mt.ToDeviced(KEYS, "cuda"), *steps[first_random:]])
        theirs = "MONAI", finished(chains.fetch_job(case, on_gpu))
        for place, gpu_memory in (("the GPU", None), ("the host", 0)):
            loader = ours.PatchLoader([case], steps, device="cuda", gpu_memory=gpu_memory, steps=10**6, progress=False)
            batches = iter(loader)
            # More than the threads have made ahead while the peer had its turn.
            in_a_row = 1 if sizes.rounds == 1 else 40
            work = f"{name}, {sizes.patches} patches, cases on {place}"
            for row in race(work, finished(partial(_take, batches, in_a_row)), theirs, rounds=sizes.rounds):
                yield Row(row.work, row.peer, row.theirs, row.ours / in_a_row)


def _host_times(sizes: Sizes) -> Iterator[Row]:
    """Each beside the time in which one thread makes that batch on the CPU."""
    case = phantom(sizes.volume)
    for name, steps in recipes(sizes).items():
        chain = ours.accelerate(steps, fast_noise=True)
        on_cpu = "a CPU thread making it", batch_job(case, chain, torch.device("cpu"), False)
        for place in ("the GPU", "the host"):
            with without_launches():
                work = f"the host's time, {name}, {sizes.patches} patches, cases on {place}"
                yield from race(work, batch_job(case, chain, META, place == "the GPU"), on_cpu, rounds=sizes.rounds)


def _take(batches: Iterator[Any], count: int) -> None:
    for _ in range(count):
        next(batches)


def _scans(sizes: Sizes) -> Iterator[Row]:
    def against_monai(work: str, mine: Job, theirs: Job) -> list[Row]:
        return race(work, finished(mine), ("MONAI", finished(theirs)), rounds=sizes.rounds)

    for shape in (sizes.volume, sizes.large_volume):
        case = {key: value.cuda() for key, value in phantom(shape).items()}
        for kind in ("dense", "compact"):
            indexers = pos_neg_indexer(ours, compact=kind == "compact"), pos_neg_indexer(mt)
            yield from against_monai(f"{kind} scan, {'x'.join(map(str, shape))}", *(partial(i, case) for i in indexers))
    label = ((sizes.rounds > 1 and ct()) or phantom(sizes.volume))["label"].cuda()
    for kind in ("dense", "compact"):
        scans = ours.ClassesToIndices(118, compact=kind == "compact"), mt.ClassesToIndices(118)
        yield from against_monai(f"{kind} scan of 118 classes", *(partial(scan, label) for scan in scans))


def _regions(sizes: Sizes) -> Iterator[Row]:
    if importlib.util.find_spec("cupy") is None:
        skipped("region_table beside CuPy", "cupy is not installed")
        return
    cupy = importlib.import_module("cupy")
    label, image = (torch.from_numpy(array).cuda() for array in cells(500_000))

    def bincounts() -> list[Any]:
        """Areas, centroids and means. Ours also has the bounding boxes."""
        ids = cupy.asarray(label).ravel()
        area = cupy.bincount(ids)
        values = (*cupy.indices(label.shape[1:]), cupy.asarray(image))
        return [area.get(), *((cupy.bincount(ids, each.ravel()) / area).get() for each in values)]

    mine = finished(partial(ours.region_table, label, image))
    yield from race("region_table, 500,000 cells", mine, ("CuPy's `bincount`", bincounts), rounds=sizes.rounds)


def run(sizes: Sizes = Sizes()) -> Iterator[Row]:  # noqa: B008 (it is immutable)
    with ThreadPoolExecutor(1, initializer=disable_helper_threads) as thread:
        yield from thread.submit(lambda: list(_host_times(sizes))).result()
    if not torch.cuda.is_available():
        skipped("the other GPU rows", "there is no CUDA device")
        return
    print(f"| on {torch.cuda.get_device_name()} | | | | |")
    for rows in (_batches, _scans, _regions):
        yield from rows(sizes)
