"""A thread pool that follows ``torch.get_num_threads()`` and survives a fork."""

from __future__ import annotations

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any, TypeVar

import torch

from .forks import after_fork

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 16  # the work is bound by memory bandwidth


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="monai_fgbg")


after_fork(_pool.cache_clear)  # a child inherits the pool but not its threads


_alone = threading.local()
_has_helpers = contextvars.ContextVar("monai_fgbg_has_helpers", default=False)


def disable_helper_threads() -> None:
    """Have this thread use no helpers from now on, since it is one of several that share the cores."""
    _alone.value = True


def thread_count() -> int:
    """How many threads the caller may use: as many as torch, or one after `disable_helper_threads`."""
    return 1 if hasattr(_alone, "value") else min(torch.get_num_threads(), MAX_THREADS)


def map_in_threads(work: Callable[[Item], Result], items: Sequence[Item], limit: int = MAX_THREADS) -> list[Result]:
    """Return ``[work(item) for item in items]``, computed on at most `limit` threads."""
    threads = min(limit, len(items), thread_count())
    if threads < 2:
        return list(map(work, items))

    results: list[Any] = [None] * len(items)
    waiting = deque(enumerate(items))

    def drain() -> None:
        while True:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = work(item)
            except BaseException:
                waiting.clear()
                raise

    # Torch keeps this mode for each thread, and only inside it may a tensor that was made in it be written to.
    helping = torch.inference_mode()(drain) if torch.is_inference_mode_enabled() else drain
    helpers = [_pool().submit(contextvars.copy_context().run, helping) for _ in range(threads - 1)]
    token = _has_helpers.set(True)
    try:
        drain()  # the caller works too, so a busy pool delays nothing and nested calls cannot deadlock
    finally:
        _has_helpers.reset(token)
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return results


_FIRST_PROCESS = os.getpid()


def can_use_torch_threads() -> bool:
    """Whether torch's own threads may do the caller's work.

    They wake far sooner than ours, but hang in a forked child, and each further thread would start a team.
    """
    is_first = threading.current_thread() is threading.main_thread() and os.getpid() == _FIRST_PROCESS
    return is_first and not _has_helpers.get()  # those already use the cores


def on_this_gpu(device: torch.device | None = None) -> Callable[[], None]:
    """What a new thread must call first to use `device`, or the caller's GPU. It would start on GPU 0."""
    if device is None and not torch.cuda.is_initialized():
        return lambda: None
    return partial(torch.cuda.set_device, torch.cuda.current_device() if device is None else device)
