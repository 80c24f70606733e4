"""Our endless iterator of batches, in the form in which trainers know nnU-Net's. Importing this needs nnU-Net."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import torch
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter

from ..loader.devices import on_device
from ..loader.gpu import GpuWorker
from ..loader.gpu_cache import naming_gpu_memory
from ..loader.prefetch import Prefetcher
from .worker import Batch, BatchWorker

_BYTES_AHEAD = 1 << 30  # where a few batches take far longer than the rest, the other threads go on so far


class Loader(NonDetMultiThreadedAugmenter):
    """A batch is a function of `entropy`, its epoch and its position. Each epoch has so many `steps`.

    It starts no process. By its base class a trainer knows to end it after training. `generator` is the loader of
    nnU-Net that it stands in for, of which trainers read the cases and the settings.
    """

    def __init__(
        self, worker: BatchWorker, generator: Any, entropy: tuple[int, ...], epoch: int, steps: int, threads: int
    ) -> None:
        super().__init__(generator, None, threads)
        gpu = None if worker.gpu is None else GpuWorker(worker.gpu, partial(on_device, device=worker.gpu))
        if gpu is not None:
            with torch.cuda.device(gpu.device), naming_gpu_memory():
                gpu.check(worker.trial_batch)
        prefetcher = Prefetcher(worker, threads, gpu, _BYTES_AHEAD if worker.chain.needs_host else 0)
        self._batches = _batches(prefetcher, entropy, epoch, max(steps, 1))
        self.report = worker.chain.report

    def __next__(self) -> Batch:
        with naming_gpu_memory():
            return next(self._batches)

    def close(self) -> None:
        """End the threads of an unfinished epoch, and let go of the cases."""
        self._batches.close()

    def _finish(self, *_: Any, **__: Any) -> None:
        self.close()

    def restart(self) -> None:
        """There is no process to start again."""

    def __del__(self) -> None:
        """The batches close themselves."""


def _batches(prefetcher: Prefetcher, entropy: tuple[int, ...], first: int, steps: int) -> Generator[Batch, None, None]:
    def tasks(first: int) -> Iterator[tuple[int, ...]]:
        return ((*entropy, epoch, step) for epoch in itertools.count(first) for step in range(1, steps + 1))

    for epoch in itertools.count(first):
        yield from prefetcher.results(tasks(epoch), steps)
