"""A fork waits until our threads are between two tasks, and the child renews our global state.

A child gets every lock as it was, but none of the threads that would release it. Inside a task they may hold that of
Numba's compiler, of an import or of a numerical library, and the child would wait for it for ever.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 120  # a task may itself be waiting for the thread that forks


def after_fork(renew: Callable[[], object]) -> None:
    """Have each forked child call `renew` first. Windows does not fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=renew)


class GlobalLock:
    """A reentrant lock that a forked child finds free, whichever thread held it. It is never collected."""

    def __init__(self) -> None:
        self._renew()
        after_fork(self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            yield


class _Gate:
    """Holds a fork back until no other thread is in the middle of our work, whose locks the child would inherit."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._working: set[int] = set()
        self._forking: set[int] = set()

    def before_fork(self) -> None:
        with self._changed:
            self._forking.add(threading.get_ident())
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._working <= self._forking, PATIENCE_SECONDS)

    def after_fork_in_parent(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self._changed.notify_all()

    @contextmanager
    def task(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forking)
            self._working.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._working.discard(threading.get_ident())
                self._changed.notify_all()


_gate = _Gate()
holding_off_forks = _gate.task

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_gate.before_fork, after_in_parent=_gate.after_fork_in_parent, after_in_child=_gate.reset
    )
