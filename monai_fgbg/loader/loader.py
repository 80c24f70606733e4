"""`PatchLoader`: from a list of cases to batches on the device."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import distributed

from .._core.arrays import plain
from .._core.buffers import BufferPool
from .._core.checks import number, whole_number
from .._core.threads import thread_count
from ..chains.accelerate import Accelerated, accelerate_for_threads
from ..chains.fused import Fused
from ..chains.per_thread import PerThread, threads_for
from ..chains.splitting import split
from ..chains.swapping import own_copy
from .balance import Balance
from .batching import Batch, BatchMaker, Makers
from .prefetch import Prefetcher
from .prepared import InMemory, OnDisk
from .residence import move_to_device
from .schedule import Schedule, case_weights

DEFAULT_MAX_THREADS = 8  # beyond this, they mostly wait for the GIL


class PatchLoader:
    """Batches of patches from `cases`, as MONAI's `DataLoader` gives them. See :doc:`loader`.

    It accelerates `chain`, prepares the front of it at once, and then cuts batches on threads, a few ahead.

    Args:
        cases: MONAI's dictionaries, of paths or of arrays.
        chain: a `Compose` or a list of transforms, or the result of `accelerate`.
        batch_size: the number of cases in a batch. Each gives as many patches as its cropper cuts.
        device: where the batches go. By default they stay where the chain puts them.
        cache_dir: keep the prepared cases in this patch cache, and not in memory.
        gpu_memory: how many bytes of volumes may stay on a CUDA device; by default a quarter of its free memory.
        num_threads: by default as many as torch uses, up to 8. It does not change the batches.
        seed: batches are a function of it, the epoch, the position and the rank. By default it is drawn from torch.
        shuffle: take the cases in a new order in each epoch.
        steps: the number of batches in an epoch; by default, as many as it takes to use each case once.
        weights: draw cases in proportion to these numbers, with replacement.
        fixed: give the same batches in every epoch, for validation.
        balance: have the shares of the label cropper hold over all cases, not only inside each.
        shard: under `torch.distributed`, share the cases among the ranks. Pass False if only one rank has this loader.
        progress: show a progress bar while the cases are prepared.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> crop = RandCropByPosNegLabeld(["image", "label"], "label", 4, num_samples=3)
        >>> [tuple(batch["image"].shape) for batch in PatchLoader([case] * 3, [crop], batch_size=2, progress=False)]
        [(6, 1, 4, 4), (3, 1, 4, 4)]
    """

    def __init__(
        self,
        cases: Sequence[Any],
        chain: Any,
        batch_size: int = 1,
        *,
        device: str | torch.device | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        gpu_memory: float | None = None,
        num_threads: int | None = None,
        seed: int | None = None,
        shuffle: bool = True,
        steps: int | None = None,
        weights: Sequence[float] | None = None,
        fixed: bool = False,
        balance: bool = False,
        shard: bool = True,
        progress: bool = True,
    ) -> None:
        if isinstance(cases, (str, Mapping)) or not len(cases):
            raise ValueError("cases must be a list with a dictionary for each case, and it must not be empty.")
        self.batch_size = whole_number(batch_size, "batch_size")
        chances = None if weights is None else case_weights(weights, len(cases))
        steps = None if steps is None else whole_number(steps, "steps")
        self._schedule = Schedule(len(cases), self.batch_size, shuffle, steps, chances)
        self._device, self._fixed, self._shard = _checked_device(device), fixed, shard
        budget = None if gpu_memory is None else number(gpu_memory, "gpu_memory")
        threads = (
            min(thread_count(), DEFAULT_MAX_THREADS)
            if num_threads is None
            else whole_number(num_threads, "num_threads")
        )
        self._seed = int(torch.randint(2**62, ())) if seed is None else whole_number(seed, "seed", 0)
        self._seed_is_shared = seed is not None
        self._epoch = self._position = 0
        self._has_begun = False  # whether a pass has handed over a batch of this epoch

        self._chain = chain if isinstance(chain, Accelerated) else accelerate_for_threads(chain)
        front, rest = split(self._chain._as_compose())
        rank, ranks = self._place()
        self._prepared: InMemory | OnDisk
        if cache_dir is None:
            self._prepared = InMemory(cases, front, threads, progress and not rank, rank, ranks)
        else:
            self._prepared = OnDisk(cases, self._chain, cache_dir, threads, progress and not rank)
        first = next(iter(rest.transforms), None)
        consumed = first._consumed_keys() if isinstance(first, Fused) else ()
        samples = (self._prepared.open(position, consumed)[0] for position in range(len(cases)))
        balancing = Balance(first, samples, chances) if balance else None
        self._resident = (0, 0)
        if self._device is not None and self._device.type == "cuda":
            budget = torch.cuda.mem_get_info(self._device)[0] / 4 if budget is None else budget
            self._resident = move_to_device(self._prepared, len(cases), first, self._device, budget)
            torch.cuda.synchronize(self._device)  # the threads read them on other streams

        self._chains = PerThread(own_copy(rest, {}))
        self._threads = threads_for(self._chains, threads)
        pool = BufferPool(4 * (self._threads + 2))
        makers = Makers(
            self._chains,
            partial(
                BatchMaker, cases=cases, prepared=self._prepared, balance=balancing, device=self._device, pool=pool
            ),
        )
        self._prefetcher = Prefetcher(makers.make, self._threads)
        self._batches, self._waited, self._elapsed = 0, Counter[str](), 0.0

    def _place(self) -> tuple[int, int]:
        """Our rank, and the number of ranks."""
        if self._shard and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return 0, 1

    def __len__(self) -> int:
        return self._schedule.length(self._place()[1])

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A position that was just loaded for that epoch is kept."""
        epoch = whole_number(epoch, "epoch", 0)
        if epoch != self._epoch or self._has_begun:
            self._epoch, self._position, self._has_begun = epoch, 0, False

    def state_dict(self) -> dict[str, int]:
        """Plain values, from which `load_state_dict` resumes after the last batch that was handed over."""
        return {"seed": self._seed, "epoch": self._epoch, "position": self._position, **self._layout()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Have the next pass go on where `state` was taken."""
        layout = self._layout()
        if missing := [name for name in ("seed", "epoch", "position", *layout) if name not in state]:
            raise ValueError(f"This is not the state of a PatchLoader: it lacks {missing}.")
        seed, epoch, position = (whole_number(state[name], name, 0) for name in ("seed", "epoch", "position"))
        changes = [f"{name} was {state[name]} and is {now}" for name, now in layout.items() if state[name] != now]
        if position and (changes or position >= len(self)):
            raise ValueError(
                f"The loader cannot resume at batch {position} of an epoch: {', '.join(changes) or 'there is none'}. "
                "Use set_epoch to start that epoch again."
            )
        self._seed, self._epoch, self._position = seed, epoch, position
        self._seed_is_shared, self._has_begun = True, False

    def _layout(self) -> dict[str, int]:
        return {
            "cases": self._schedule.cases,
            "batch_size": self.batch_size,
            "length": len(self),
            "ranks": self._place()[1],
        }

    def __iter__(self) -> Iterator[Any]:
        if self._has_begun:  # the last pass was left early
            self.set_epoch(self._epoch + 1)
        rank, ranks = self._place()
        if ranks > 1 and not self._seed_is_shared:  # all ranks must shuffle alike
            shared = [self._seed]
            distributed.broadcast_object_list(shared)
            self._seed, self._seed_is_shared = shared[0], True
        epoch, first, length = self._epoch, self._position, len(self)
        batches = self._prefetcher.results(self._tasks(epoch, first, rank, ranks), length - first)
        with closing(batches):  # type: ignore[type-var]
            asked = time.perf_counter()
            for position, batch in enumerate(batches, first + 1):
                self._account(batch, arrived := time.perf_counter(), asked)
                self._epoch, self._position, self._has_begun = (
                    (epoch + 1, 0, False) if position == length else (epoch, position, True)
                )
                yield _handed_over(batch, self._device)
                self._elapsed += (asked := time.perf_counter()) - arrived

    def _tasks(self, first_epoch: int, first: int, rank: int, ranks: int) -> Iterator[Any]:
        """The seed and the cases of each batch from here on, also of later epochs."""
        for epoch in itertools.count(first_epoch):
            seeded = 0 if self._fixed else epoch
            order = self._schedule.order(self._seed, seeded, rank, ranks)
            for position in range(first if epoch == first_epoch else 0, self._schedule.length(ranks)):
                cases = order[position * self.batch_size : (position + 1) * self.batch_size]
                yield (self._seed, seeded, position + 1, rank + 1), tuple(cases.tolist())

    def _account(self, batch: Batch, arrived: float, asked: float) -> None:
        """A wait is put down to the steps in proportion to their time in that batch."""
        self._batches += 1
        self._elapsed += arrived - asked
        total = sum(batch.seconds.values())
        self._waited.update({step: (arrived - asked) * seconds / total for step, seconds in batch.seconds.items()})

    def summary(self) -> str:
        """The report of the chain, where the data lives, and how long the caller has waited and on which steps."""
        lines = [str(self._chain.report), "", f"{self._schedule.cases:,} cases are {self._prepared}."]
        if self._resident[0]:
            lines.append(
                f"The volumes of {self._resident[0]:,} are on {self._device} ({self._resident[1] / 1e6:,.1f} MB)."
            )
        waited = sum(self._waited.values())
        if self._batches:
            lines.append(
                f"The caller waited {waited:.3f} s for {self._batches:,} batches from {self._threads} thread(s), "
                f"which is {waited / self._elapsed:.1%} of its loop:"
            )
            lines += [f"{seconds:10.3f} s  {step}" for step, seconds in self._waited.most_common()]
        return "\n".join(lines)


def _checked_device(device: Any) -> torch.device | None:
    device = None if device is None else torch.device(device)
    if device is None or device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no CUDA device. Leave it out to get batches on the CPU.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _handed_over(batch: Batch, device: torch.device | None) -> Any:
    """The caller's stream waits for the batch, and its memory is not used again before that stream is done with it."""
    if batch.ready is not None:
        stream = torch.cuda.current_stream(device)
        stream.wait_event(batch.ready)
        for tensor in _leaves(batch.values):
            if isinstance(tensor, torch.Tensor) and plain(tensor).is_cuda:
                plain(tensor).record_stream(stream)
    return batch.values


def _leaves(values: Any) -> Iterator[Any]:
    if isinstance(values, (dict, list, tuple)):
        for value in values.values() if isinstance(values, dict) else values:
            yield from _leaves(value)
    else:
        yield values
