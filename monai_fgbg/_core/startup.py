"""The time in which this process loads and compiles kernels, so that reports do not charge it to a step."""

from __future__ import annotations

import threading
import time
from types import TracebackType

from .forks import after_fork

STARTUP = "(start-up: loading and compiling kernels)"


class _Clock:
    """A context that any thread may enter. It runs while one is inside, since the others then wait for the GIL."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._inside = threading.Lock(), 0
        self._state: tuple[float, float | None] = 0.0, None  # the seconds so far, and since when it runs

    def __enter__(self) -> None:
        with self._lock:
            self._inside, self._state = self._inside + 1, (self.seconds(), time.perf_counter())

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        with self._lock:
            self._inside = max(self._inside - 1, 0)
            self._state = self.seconds(), time.perf_counter() if self._inside else None

    def seconds(self) -> float:
        total, since = self._state
        return total if since is None else total + time.perf_counter() - since


starting_up = _Clock()
after_fork(starting_up.reset)


def clocks() -> tuple[float, float]:
    """The time, and the seconds of start-up so far, for `charge`."""
    return time.perf_counter(), starting_up.seconds()


def charge(seconds: dict[str, float], name: str, began: tuple[float, float]) -> None:
    """Add the time since the `clocks` of `began` to the `seconds` of `name`, but its start-up to `STARTUP`."""
    startup = starting_up.seconds() - began[1]
    seconds[name] = seconds.get(name, 0.0) + max(time.perf_counter() - began[0] - startup, 0.0)
    if startup > 0:
        seconds[STARTUP] = seconds.get(STARTUP, 0.0) + startup
