"""The state that a cropper keeps between calls: its generator, also in unseeded workers, and its latest draw."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

import numpy as np
from monai.transforms import Randomizable
from torch.utils.data import get_worker_info

from .._core.warnings import warn
from ..sampling.controls import DEFAULT_DRAW, DrawOptions

Self = TypeVar("Self", bound="Seeded")


class Seeded(Randomizable):
    """`Randomizable`, with the seed passed on to the `cropper` inside it, if there is one."""

    _seeded_in: int | None = None

    def set_random_state(self: Self, seed: int | None = None, state: np.random.RandomState | None = None) -> Self:
        Randomizable.set_random_state(self, seed, state)
        self._seeded_in = os.getpid()
        if hasattr(self, "cropper"):
            self.cropper.set_random_state(seed, state)
        return self

    def _random(self, order: DrawOptions = DEFAULT_DRAW) -> np.random.RandomState:
        """`R`, renewed in a worker that inherited it: torch's loader would have every worker repeat one stream."""
        if order.random is not None:
            return order.random
        if (worker := get_worker_info()) is not None and self._seeded_in != (process := os.getpid()):
            stream = np.random.MT19937([worker.seed, next(_stream_numbers(process))])
            self.set_random_state(state=np.random.RandomState(stream))
            if not worker.id:
                warn(
                    f"This loader does not seed the transforms in its workers. {type(self).__name__} therefore follows "
                    "torch.manual_seed and ignores set_random_state, and the chain's other random steps repeat in "
                    "every worker and epoch. Use PatchLoader, monai.data.DataLoader or ThreadDataLoader, which seed "
                    "the chain, or pass worker_init_fn=monai.data.worker_init_fn.",
                    stacklevel=2,
                )
        return self.R


@cache
def _stream_numbers(process: int) -> Iterator[int]:
    return itertools.count()


class Latest:
    """What `randomize` left for a later call with ``randomize=False``. A thread sees its own, if it has any."""

    def __init__(self, value: Any) -> None:
        self._of_any_thread = value
        self._thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Latest, (self.get(),)

    def get(self) -> Any:
        return getattr(self._thread, "value", self._of_any_thread)

    def set(self, value: Any) -> None:
        self._of_any_thread = self._thread.value = value


def has_own_randomize(transform: Any) -> bool:
    """Whether a user's code has replaced `randomize`, which then decides the centers."""
    return not str(getattr(transform.randomize, "__module__", "")).startswith("monai_fgbg.")
