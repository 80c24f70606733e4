"""An endless loader of nnU-Net's batches, whose threads live only while an epoch's batches are being taken."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .._core.buffers import BufferPool, own_pool
from .._core.doubts import warn_once
from ..loader.moving import hand_over
from ..loader.prefetch import Prefetcher
from ..loader.residence import naming_gpu_memory
from .boxes import Boxes
from .cases import Cases
from .patches import Patches
from .reading import Chain

Batch = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Maker:
    cases: Cases
    boxes: Boxes
    chain: Chain
    batch_size: int
    rank: int  # the number of spatial axes of a patch
    gpu: torch.device | None
    pool: BufferPool
    _own: threading.local = field(default_factory=threading.local)

    def __call__(self, entropy: tuple[int, ...]) -> tuple[Batch, torch.cuda.Event | None]:
        own_pool.set(self.pool)
        if self.gpu is not None and not hasattr(self._own, "stream"):
            self._own.stream = torch.cuda.Stream(self.gpu)
        with torch.cuda.stream(self._own.stream) if self.gpu else nullcontext(), torch.no_grad():
            batch = self._batch(np.random.default_rng(entropy))
            return batch, self._own.stream.record_event() if self.gpu else None

    def _batch(self, random: np.random.Generator) -> Batch:
        drawn, spatial = random.integers(len(self.cases.names), size=self.batch_size), self.chain.spatial
        opened = {at: self.cases[at] for at in set(drawn.tolist())}
        cases = [opened[at] for at in drawn.tolist()]
        starts = self.boxes.starts(random, cases, self.boxes.forced(random, len(cases)))
        patches = spatial.cut(
            cases, starts, self.boxes.size, spatial.draw(random, len(cases)), self.gpu or torch.device("cpu")
        )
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
    """A batch is a function of `entropy`, its epoch and its position. Each epoch has so many `steps`."""

    def __init__(self, maker: Maker, entropy: tuple[int, ...], epoch: int, steps: int, threads: int) -> None:
        self._batches = _batches(Prefetcher(maker, threads, maker.gpu), entropy, epoch, max(steps, 1))
        self._gpu, self.report = maker.gpu, maker.chain.report

    def __iter__(self) -> Loader:
        return self

    def __next__(self) -> Batch:
        with naming_gpu_memory():
            batch, ready = next(self._batches)
        if ready is not None:
            hand_over(batch, ready, self._gpu)
        return batch

    def close(self) -> None:
        """End the threads of an unfinished epoch, and let go of the cases."""
        self._batches.close()


def _batches(
    prefetcher: Prefetcher, entropy: tuple[int, ...], first: int, steps: int
) -> Generator[tuple[Batch, Any], None, None]:
    def tasks(first: int) -> Iterator[tuple[int, ...]]:
        return ((*entropy, epoch, step) for epoch in itertools.count(first) for step in range(1, steps + 1))

    for epoch in itertools.count(first):
        yield from prefetcher.results(tasks(epoch), steps)
