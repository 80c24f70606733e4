"""Making batches ahead of the caller, on threads that live only as long as one pass."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from .._core.forks import holding_off_forks
from .._core.threads import disable_helper_threads, on_this_gpu
from .gpu import MAX_AHEAD, GpuWorker, Made, Make, tensors_in


class Prefetcher:
    """Runs ``make(task, device)`` for a task ahead on each thread. What a pass has made for the next is kept for it.

    Without a `gpu`, the device is None, which leaves the batch where its steps put it. The threads then go further
    ahead, as far as the batches fit into `bytes_ahead`, so that a slow batch does not leave the others idle.
    """

    def __init__(self, make: Make, threads: int, gpu: GpuWorker | None, bytes_ahead: int = 0) -> None:
        self._make, self._threads, self._gpu = make, threads, gpu
        self._bytes_ahead, self._depth = bytes_ahead if gpu is None and threads > 1 else 0, 0
        self._kept: dict[Any, Future[Made]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._make, self._threads, self._gpu, self._bytes_ahead)

    @property
    def threads(self) -> int:
        return self._threads if self._gpu is None or self._gpu.fault else min(self._threads, MAX_AHEAD)

    def keep_only(self, is_current: Callable[[Any], bool]) -> None:
        """Of what was made for the next pass, drop the results of all other tasks."""
        self._kept = {task: made for task, made in self._kept.items() if is_current(task)}

    def _run(self, task: Any, mark: torch.cuda.Event | None) -> Made:
        with holding_off_forks():
            if self._gpu is None or mark is None:
                return Made(self._make(task, None))
            return self._gpu.make(self._make, task, mark)

    def results(self, tasks: Iterable[Any], count: int) -> Generator[Any, None, None]:
        """The batches of the first `count` of `tasks`, in order. The threads have ended when the last is given."""
        gpu, threads, kept, self._kept = self._gpu, self.threads, self._kept, {}
        pool = ThreadPoolExecutor(threads, "monai_fgbg loader", _begin, (on_this_gpu(gpu.device if gpu else None),))
        started = (
            (task, kept.pop(task) if task in kept else pool.submit(self._run, task, gpu.mark() if gpu else None))
            for task in tasks
        )
        try:
            ahead = deque(itertools.islice(started, threads))
            for left in reversed(range(count)):
                _, future = ahead.popleft()
                wanted = max(threads, min(self._depth, left)) if left else 0
                ahead.extend(itertools.islice(started, max(wanted - len(ahead), 0)))
                made = future.result()
                if self._bytes_ahead and not self._depth:
                    self._depth = self._bytes_ahead // max(sum(own.nbytes for own in tensors_in(made.batch)), 1)
                if not left:
                    pool.shutdown(cancel_futures=True)
                    self._kept = {task: own for task, own in ahead if not own.cancelled() and own.exception() is None}
                del future
                yield made.batch if gpu is None else gpu.hand_over(made)
        finally:
            pool.shutdown(cancel_futures=True)


def _begin(choose_gpu: Callable[[], None]) -> None:
    disable_helper_threads()
    choose_gpu()
