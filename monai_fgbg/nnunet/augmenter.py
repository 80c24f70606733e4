"""Our endless iterator of batches, in the form in which trainers know nnU-Net's. Importing this needs nnU-Net."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from functools import partial
from typing import Any

import torch
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter

from ..loader.devices import on_device
from ..loader.gpu import GpuWorker
from ..loader.gpu_cache import naming_gpu_memory
from ..loader.prefetch import Prefetcher
from .worker import Batch, BatchMaker

_BYTES_AHEAD = 1 << 30  # where a few batches take far longer than the rest, the other threads go on so far


class Loader(NonDetMultiThreadedAugmenter):
    """A batch is a function of `entropy`, its epoch and its position. Each epoch has so many `steps`.

    It starts no process. By its base class a trainer knows to end it after training. `generator` is the loader of
    nnU-Net that it stands in for, of which trainers read the cases and the settings.
    """

    def __init__(
        self, worker: BatchMaker, generator: Any, entropy: tuple[int, ...], epoch: int, steps: int, threads: int
    ) -> None:
        super().__init__(generator, None, threads)
        gpu = None if worker.gpu is None else GpuWorker(worker.gpu, partial(on_device, device=worker.gpu))
        if gpu is not None:
            with torch.cuda.device(gpu.device), naming_gpu_memory():
                gpu.check(worker.trial_batch)
        self._worker, self._entropy, self._steps = worker, entropy, max(steps, 1)
        self._prefetcher = partial(Prefetcher, worker, threads, gpu, _BYTES_AHEAD if worker.chain.needs_host else 0)
        self._given = epoch * self._steps  # the batches before the next, counted from the first epoch
        self._batches: Generator[Batch, None, None] | None = None
        self.report = worker.chain.report

    def __next__(self) -> Batch:
        if self._batches is None:
            self._batches = _batches(self._prefetcher(), self._entropy, self._given, self._steps)
        batches, self._batches = self._batches, None  # after an error, the next call starts them anew
        with naming_gpu_memory():
            batch = next(batches)
        self._batches, self._given = batches, self._given + 1
        return batch

    def close(self) -> None:
        """End the threads of an unfinished epoch, and give back the memory. The next batch would take both again."""
        if self._batches is not None:
            self._batches.close()
        self._batches = None
        self._worker.cases.store.clear()
        self._worker.pool.clear()

    def _finish(self, *_: Any, **__: Any) -> None:
        self.close()

    def restart(self) -> None:
        self.close()

    def __del__(self) -> None:
        """The batches close themselves."""


def _batches(prefetcher: Prefetcher, entropy: tuple[int, ...], given: int, steps: int) -> Generator[Batch, None, None]:
    while True:
        tasks = ((*entropy, at // steps, at % steps + 1) for at in itertools.count(given))
        yield from prefetcher.results(tasks, left := steps - given % steps)
        given += left
