"""Working through all cases on threads, with a progress bar and one error at the end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from .._core.names import failed_step, root_cause
from .._core.optional import progress_bar
from .._core.threads import on_this_gpu
from .._core.urls import without_secrets
from ..rules.rule import RefusedError
from .cases import described

NAMED_CASES = 3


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
        raise _error_for(failures, items) from failures[min(failures)]
    return built


def _error_for(failures: Mapping[int, Exception], items: Sequence[Any]) -> Exception:
    """One error that counts the failed cases and names the first few, so that a user can mend them in one go."""
    positions = sorted(failures)
    count, lines = f"{len(failures)} of {len(items)} cases could not be prepared (positions {positions[:20]}). ", []
    for position in positions[:NAMED_CASES]:
        error = failures[position]
        step = f" in {failed_step(error)}" if failed_step(error) else ""
        lines.append(f"Case {position}, {described(items[position]):.300}, failed{step} with: {root_cause(error)}")
    are_refused = all(isinstance(root_cause(error), RefusedError) for error in failures.values())
    return (RefusedError if are_refused else RuntimeError)(without_secrets(count + "\n".join(lines)))
