"""What happens to the steps of a chain at run time, for the report. Nothing else about a compiled chain changes."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .._core.startup import charge, clocks


class StepLog:
    """Of one step: on how many samples it has run as it is, by reason, and how it has departed from MONAI's.

    The copies of a step for other threads write to one log. Another process starts with an empty one.
    """

    __slots__ = ("corrections", "difference", "fallbacks", "is_compared")

    def __init__(self) -> None:
        self.fallbacks = Counter[str]()
        self.corrections: dict[str, None] = {}
        self.is_compared = False  # with the installed MONAI, on whole volumes
        self.difference: str | None = None  # that this has shown

    def __reduce__(self) -> tuple[Any, ...]:
        return StepLog, ()

    def __deepcopy__(self, _: Any) -> StepLog:
        return self

    def fall_back(self, reason: str) -> None:
        """Note that the step, or a part of it, has run as it is on one more sample."""
        self.fallbacks[reason] += 1

    def correct(self, how: str) -> None:
        """Note `how` the step has departed from MONAI's."""
        self.corrections[how] = None


class ChainLog:
    """The log of each transform of a chain, and the `seconds` that its fixed steps have taken, by their names."""

    # With no __dict__, it stays out of the hashes that name cache entries.
    __slots__ = ("_lock", "_logs", "seconds")

    def __init__(self, logs: Iterable[tuple[Any, StepLog]] = ()) -> None:
        self._logs = {id(transform): (transform, log) for transform, log in logs}
        self.seconds: dict[str, float] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChainLog, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> ChainLog:
        # A chain copies its transforms before its log, and a part of a chain must not copy those of the other parts.
        copied = ChainLog()
        copied._logs = {
            id(each := memo.get(name, transform)): (each, log) for name, (transform, log) in self._logs.items()
        }
        copied.seconds, copied._lock = self.seconds, self._lock
        return copied

    def of(self, transform: Any) -> StepLog:
        """The log of `transform`."""
        found = self._logs.get(id(transform)) or self._logs.setdefault(id(transform), (transform, StepLog()))
        return found[1]

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """A context whose time counts for the step of this `name`."""
        began = clocks()
        yield
        with self._lock:
            charge(self.seconds, name, began)
