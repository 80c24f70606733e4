"""An endless loader of nnU-Net's batches, whose threads live only while an epoch's batches are being taken."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from .._core.buffers import BufferPool, own_pool
from .._core.warnings import warn_once
from ..loader.devices import on_device
from ..loader.gpu import HOST, GpuWorker
from ..loader.gpu_cache import naming_gpu_memory
from ..loader.prefetch import Prefetcher
from .boxes import Boxes
from .cases import Cases
from .frontend import Chain
from .patches import Patches

Batch = dict[str, Any]
_TRIAL_PATCHES, _TRIAL_LENGTH = 4, 32


@dataclass(frozen=True, eq=False)
class BatchWorker:
    """Makes a batch of nnU-Net's from a seed: it draws cases and boxes, cuts the patches and runs the stages."""

    cases: Cases
    boxes: Boxes
    chain: Chain
    batch_size: int
    rank: int  # the number of spatial axes of a patch
    gpu: torch.device | None
    pool: BufferPool

    def __call__(self, entropy: tuple[int, ...], device: torch.device | None) -> Batch:
        token = own_pool.set(self.pool)
        try:
            with torch.no_grad():
                return self._batch(np.random.default_rng(entropy), device or HOST)
        finally:
            own_pool.reset(token)

    def trial_batch(self, _: object, device: torch.device | None) -> Batch:
        """A few small patches, from the steps up to the first that runs as it is."""
        stages = list(itertools.takewhile(lambda stage: stage.op is not stage.original, self.chain.stages))
        box, patch = (
            tuple(min(length, _TRIAL_LENGTH) for length in own) for own in (self.boxes.size, self.chain.spatial.size)
        )
        chain = self.chain._replace(spatial=replace(self.chain.spatial, size=patch), stages=stages)
        boxes = replace(self.boxes, size=box, patch_size=patch)
        return replace(self, cases=self.cases.unkept(), boxes=boxes, chain=chain, batch_size=_TRIAL_PATCHES)(
            (0,), device
        )

    def _batch(self, random: np.random.Generator, device: torch.device) -> Batch:
        drawn, spatial = random.integers(len(self.cases.names), size=self.batch_size), self.chain.spatial
        opened = {at: self.cases.get(at, device) for at in set(drawn.tolist())}
        cases = [opened[at] for at in drawn.tolist()]
        starts = self.boxes.starts(random, cases, self.boxes.forced(random, len(cases)))
        warps = spatial.draw(random, len(cases))
        paths = spatial.displacements(random, warps[1], device)
        patches = spatial.cut(cases, starts, self.boxes.size, warps, paths, device)
        if self.rank == 2:
            patches = Patches(patches.images[:, :, 0], patches.labels[:, :, 0])
        for stage in self.chain.stages:
            op = stage.op
            if op is not stage.original and (patches.extras or isinstance(patches.labels, list)):
                problem = "a step before it has added a key or made a list of labels. Move it before that step."
                warn_once(op := stage.original, "form", f"{stage.name} runs as it is, because {problem}")
            patches = op(patches, random)
        return {"data": patches.images, "target": patches.labels, "keys": self.cases.names[drawn]}


class Loader:
    """An endless iterator of nnU-Net's batches.

    A batch is a function of `entropy`, its epoch and its position. Each epoch has so many `steps`.
    """

    def __init__(self, worker: BatchWorker, entropy: tuple[int, ...], epoch: int, steps: int, threads: int) -> None:
        gpu = None if worker.gpu is None else GpuWorker(worker.gpu, partial(on_device, device=worker.gpu))
        if gpu is not None:
            with torch.cuda.device(gpu.device), naming_gpu_memory():
                gpu.check(worker.trial_batch)
        self._batches = _batches(Prefetcher(worker, threads, gpu), entropy, epoch, max(steps, 1))
        self.report = worker.chain.report

    def __iter__(self) -> Loader:
        return self

    def __next__(self) -> Batch:
        with naming_gpu_memory():
            return next(self._batches)

    def close(self) -> None:
        """End the threads of an unfinished epoch, and let go of the cases."""
        self._batches.close()


def _batches(prefetcher: Prefetcher, entropy: tuple[int, ...], first: int, steps: int) -> Generator[Batch, None, None]:
    def tasks(first: int) -> Iterator[tuple[int, ...]]:
        return ((*entropy, epoch, step) for epoch in itertools.count(first) for step in range(1, steps + 1))

    for epoch in itertools.count(first):
        yield from prefetcher.results(tasks(epoch), steps)
