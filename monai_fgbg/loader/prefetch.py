"""Making batches ahead of the caller, on threads that live only as long as one pass."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from .._core.forks import holding_off_forks
from .._core.threads import on_this_gpu, work_alone


class Prefetcher:
    """Runs ``make(task)`` for a few tasks ahead. What a finished pass has made for the next is kept for it."""

    def __init__(self, make: Callable[[Any], Any], threads: int, gpu: torch.device | None) -> None:
        self._make, self._threads, self._gpu = make, threads, gpu
        self._kept: dict[Any, Future[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._make, self._threads, self._gpu)

    def _run(self, task: Any) -> Any:
        with holding_off_forks():
            return self._make(task)

    def results(self, tasks: Iterable[Any], count: int) -> Iterator[Any]:
        """The results of the first `count` of `tasks`, in order. The threads have ended when the last is given."""
        kept, self._kept = self._kept, {}
        pool = ThreadPoolExecutor(self._threads, "monai_fgbg loader", _begin, (on_this_gpu(self._gpu),))
        started = ((task, kept.pop(task) if task in kept else pool.submit(self._run, task)) for task in tasks)
        try:
            ahead = deque(itertools.islice(started, self._threads))
            for left in reversed(range(count)):
                _, future = ahead.popleft()
                ahead.extend(itertools.islice(started, int(left > 0)))
                result = future.result()
                if not left:
                    pool.shutdown(cancel_futures=True)
                    self._kept = {task: own for task, own in ahead if not own.cancelled() and own.exception() is None}
                del future
                yield result
        finally:
            pool.shutdown(cancel_futures=True)


def _begin(choose_gpu: Callable[[], None]) -> None:
    work_alone()
    choose_gpu()
