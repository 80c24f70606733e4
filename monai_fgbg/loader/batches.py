"""Making the batches of a loader on threads, and handing them over on its device."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from .._core.buffers import BufferPool
from .._core.interop import pinned
from ..arrays.samples import Data, samples_in
from ..compiler.frontend.copies import own_copy
from ..compiler.staged import StagedChain
from ..kernels.operations import DeferredCheck
from ..runtime.fused import Fused
from ..runtime.generators import warn_of_unseeded_steps
from ..runtime.hidden_draws import keeping_global_generators
from ..runtime.per_thread import PerThread, threads_for
from ..transforms.compose import with_steps
from .balance import Balance
from .collate import PatchCollate
from .devices import metadata_keys, on_device
from .gpu import HOST, GpuWorker, tensors_in
from .gpu_cache import naming_gpu_memory
from .prefetch import Prefetcher
from .prepared import PreparedCases
from .summary import Waits
from .users_steps import runs_users_code
from .worker import MAKING_PATCHES, Batch, BatchMaker, BatchRequest, Setup

SCRATCH_BUFFERS = 12  # idle ones for each thread, for the passes below the last


class BatchOptions(NamedTuple):
    """The options of a loader that say how its batches are made, and where they go."""

    threads: int
    device: torch.device | None
    collate_fn: Callable[[list[Any]], Any]
    pins: bool

    @property
    def gpu(self) -> torch.device | None:
        return self.device if self.device is not None and self.device.type == "cuda" else None


class Batches:
    """Makes batches from the `prepared` cases with the rest of `chain`. An earlier one may know a `gpu_fault`."""

    def __init__(
        self,
        chain: StagedChain,
        prepared: PreparedCases,
        balance: Balance | None,
        options: BatchOptions,
        gpu_fault: str | None,
    ) -> None:
        rest, gpu, metadata = chain.rest, options.gpu, metadata_keys(chain.whole)
        self._opaque = with_steps(rest, [stage for stage in rest.transforms if not isinstance(stage, Fused)])
        self.runs_users_code = runs_users_code(self._opaque)
        warn_of_unseeded_steps(self._opaque)
        copies = PerThread(own_copy(self._opaque, {}))
        threads = threads_for(copies, options.threads)
        ours = options.collate_fn if type(options.collate_fn) is PatchCollate else None
        pool = BufferPool(4 * (threads + 2), mapped=True)
        other_fn = None if ours else options.collate_fn
        # Torch lets several threads use the host and CUDA. Any other device gets its batches in the caller's thread.
        is_threaded = options.device is None or options.device.type in ("cpu", "cuda")
        self._last_device = None if is_threaded else options.device
        self.setup = Setup(
            rest=rest,
            prepared=prepared,
            balance=balance,
            device=options.device if is_threaded else None,
            collate=(ours or PatchCollate())._for_loader(pool, bool(gpu) or options.pins, chain.box_keys),
            collate_fn=partial(_collated_and_pinned, other_fn) if other_fn and options.pins else other_fn,
            scratch=BufferPool(SCRATCH_BUFFERS * threads, mapped=True),
            metadata=metadata,
            on_host={},
            allowed=chain.allowed,
        )
        self._gpu_worker = None if gpu is None else GpuWorker(gpu, partial(_sent, gpu, metadata), gpu_fault)
        self._prefetcher = Prefetcher(BatchMakers(self.setup, copies).make, threads, self._gpu_worker)

    @property
    def threads(self) -> int:
        return self._prefetcher.threads

    @property
    def gpu_fault(self) -> str | None:
        """Why the batches are made on the host, although they are for a GPU."""
        return None if self._gpu_worker is None else self._gpu_worker.fault

    def check_gpu(self) -> None:
        """Compare two patches from the GPU with those of the host."""
        if self._gpu_worker is not None:
            with keeping_global_generators():
                self._gpu_worker.check(partial(trial_batch, self.setup))

    def forget_stale(self) -> None:
        """Drop each batch that was made ahead, in the pass before, from a case that has changed since."""
        self._prefetcher.keep_only(lambda request: all(map(self.setup.prepared.is_unchanged, request[1])))

    def made(self, requests: Iterable[BatchRequest], count: int, waits: Waits) -> Generator[Any, None, None]:
        """The batches of the first `count` of the `requests`. Later ones may be made ahead."""
        with closing(self._prefetcher.results(requests, count)) as batches, naming_gpu_memory():
            asked, checks = time.perf_counter(), deque[tuple[DeferredCheck, str]]()
            for number, batch in enumerate(batches, 1):
                waits.add(batch.seconds, (arrived := time.perf_counter()) - asked)
                checks += batch.checks
                settle(checks, must_wait=number == count)
                yield on_device(batch.values, self._last_device, self.setup.metadata)
                waits.elapsed += (asked := time.perf_counter()) - arrived

    def with_history(self, requests: Iterable[BatchRequest]) -> Iterator[list[Any]]:
        """The samples of each request, each with its history. Nothing that the loader will give depends on this."""
        setup = replace(self.setup, collate_fn=samples_in, keeps_history=True)
        makers = BatchMakers(setup, PerThread(own_copy(self._opaque, {})))
        for request in requests:
            with keeping_global_generators():
                (batch,) = Prefetcher(makers.make, 1, self._gpu_worker).results([request], 1)
            yield batch.values


def settle(checks: deque[tuple[DeferredCheck, str]], must_wait: bool) -> None:
    """Raise for bad input that a GPU has found, in this batch or in an earlier one."""
    while checks and (must_wait or checks[0][0].numbers.has_arrived()):
        check, cases = checks.popleft()
        try:
            check.settle()
        except ValueError as error:
            raise RuntimeError(f"{MAKING_PATCHES} failed on case {cases}: {error}") from error


class BatchMakers:
    """Lends each thread a `BatchMaker` with a copy of the `opaque` stages."""

    def __init__(self, setup: Setup, opaque: PerThread) -> None:
        self._setup, self._opaque = setup, opaque
        self._by_chain: dict[tuple[int, bool], BatchMaker] = {}

    def __reduce__(self) -> tuple[type, tuple[Setup, PerThread]]:
        return BatchMakers, (self._setup, self._opaque)

    def make(self, task: BatchRequest, device: torch.device | None) -> Batch:
        """If the setup is for a GPU, `device` is that or the host."""
        with self._opaque.borrow() as opaque:
            name = id(opaque), device == HOST
            if name not in self._by_chain:
                self._by_chain[name] = BatchMaker(_for_device(self._setup, device), opaque)
            return self._by_chain[name].make(*task)


def _for_device(setup: Setup, device: torch.device | None) -> Setup:
    return replace(setup, device=HOST, leaves_gpu=True) if device == HOST else setup


def trial_batch(setup: Setup, _: object, device: torch.device | None) -> object:
    """The arrays of the first patches of the first case, from the stages up to the first that is folded."""
    stages = list(setup.rest.transforms)
    stages = stages[: next((at + 1 for at, stage in enumerate(stages) if isinstance(stage, Fused)), 0)]
    opaque = own_copy(with_steps(setup.rest, [stage for stage in stages if not isinstance(stage, Fused)]), {})
    small = replace(setup, rest=with_steps(setup.rest, stages), balance=None, collate_fn=_arrays_of, is_trial=True)
    return copy_context().run(BatchMaker(_for_device(small, device), opaque).make, [0], [0]).values


def _arrays_of(data: list[Data]) -> list[torch.Tensor]:
    return list(tensors_in(data))


def _collated_and_pinned(collate_fn: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    return pinned(collate_fn(samples))


def _sent(device: torch.device, metadata: Collection[Hashable], batch: Batch) -> Batch:
    return batch._replace(values=on_device(batch.values, device, metadata))
