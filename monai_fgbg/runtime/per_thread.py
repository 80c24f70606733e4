"""A chain for each thread. MONAI's readers keep state between two calls, so threads must not share one."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from monai.transforms import Compose

from .._core.forks import GlobalLock
from .._core.steps import step_name
from .._core.warnings import warn
from ..transforms.compose import leaves
from .generators import unseeded_generators
from .introspection import is_users_code

_turns = GlobalLock()  # for all chains that cannot be copied, which may share steps


class PerThread:
    """Lends the main thread `chain` itself and any other thread a copy. Without copies, threads take turns."""

    def __init__(self, chain: Compose) -> None:
        self._chain = chain
        self._idle: list[Compose] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return PerThread, (self._chain,)

    @cached_property
    def _pristine(self) -> Compose | None:
        """Copies are made from a chain that never runs, as one that is running changes under the copying."""
        with _turns.held():
            try:
                return _copy_of(self._chain)
            except Exception:  # each object that refuses has an error of its own
                return None

    def uncopyable_step(self) -> str | None:
        """The name of a step because of which only one thread can work at a time."""
        if self._pristine is not None:
            return None
        refusing = (step for step in leaves(self._chain, any_order=True) if PerThread(step)._pristine is None)
        return step_name(next(refusing, self._chain))

    @contextmanager
    def borrow(self) -> Iterator[Compose]:
        if threading.current_thread() is threading.main_thread() or self._pristine is None:
            with _turns.held():
                yield self._chain
            return
        try:
            chain = self._idle.pop()
        except IndexError:
            chain = _copy_of(self._pristine)
        try:
            yield chain
        finally:
            self._idle.append(chain)


def _copy_of(chain: Compose) -> Compose:
    """It shares the generators that nothing seeds, since copies of those would repeat each other's draws."""
    steps = filter(is_users_code, leaves(chain, any_order=True))
    return copy.deepcopy(chain, {id(each): each for step in steps for each in unseeded_generators(step)})


def threads_for(chains: PerThread, wanted: int) -> int:
    """`wanted`, or 1 with a warning if the chain cannot be copied."""
    if wanted > 1 and (step := chains.uncopyable_step()):
        warn(
            f"{step} cannot be copied, and threads must not share it, so the work is done on one thread. Give it a "
            "__deepcopy__ method, or have it open files and make locks when it is called.",
            stacklevel=3,
        )
        return 1
    return wanted
