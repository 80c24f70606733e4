"""The random state of a cropper, also in DataLoader workers that nobody has seeded."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from functools import cache
from typing import TypeVar

import numpy as np
from monai.transforms import Randomizable
from torch.utils.data import get_worker_info

from .._core.warnings import warn
from ..sampling.controls import NO_ORDER, Order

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

    def _random(self, order: Order = NO_ORDER) -> np.random.RandomState:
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
