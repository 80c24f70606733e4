"""Working through all cases on threads, with a progress bar and one error at the end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from .._core.names import failed_step, root_cause
from .._core.optional import progress_bar
from .._core.threads import on_this_gpu


def prepare_all(
    build: Callable[[int, bool], bool | None], items: Sequence[Any], workers: int, title: str | None
) -> int:
    """Call ``build(position, wait)`` for each item, and count the True results. Those that give None come again."""
    failures: dict[int, Exception] = {}

    def attempt(position: int, wait: bool) -> bool | None:
        try:
            return build(position, wait)
        except Exception as error:
            failures[position] = error
            return False

    def outcomes(each: Callable[..., Iterator[bool | None]]) -> Iterator[bool]:
        taken = []
        for position, built in enumerate(each(partial(attempt, wait=False), range(len(items)))):
            if built is None:
                taken.append(position)
            else:
                yield built
        yield from map(bool, each(partial(attempt, wait=True), taken))

    pool = ThreadPoolExecutor(workers, initializer=on_this_gpu())
    try:
        results = outcomes(pool.map if workers > 1 else map)
        built = sum(progress_bar(results, len(items), title, "cache") if title else results)
    finally:
        pool.shutdown(cancel_futures=True)
    if failures:
        first = min(failures)
        raise RuntimeError(
            f"{len(failures)} of {len(items)} cases could not be prepared (positions {sorted(failures)[:20]}). "
            f"The first, {items[first]!r:.300}, failed{_in_step(failures[first])} with: {root_cause(failures[first])}"
        ) from failures[first]
    return built


def _in_step(error: Exception) -> str:
    return f" in {failed_step(error)}" if failed_step(error) else ""
