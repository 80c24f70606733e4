"""Random states for DataLoader workers that nobody has seeded."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from functools import cache

import numpy as np
from torch.utils.data import get_worker_info


@cache
def _stream_numbers(process: int) -> Iterator[int]:
    return itertools.count()


def worker_random_state() -> np.random.RandomState | None:
    """A new state that depends only on torch's seed for this worker and on the order of asking; None elsewhere."""
    worker = get_worker_info()
    if worker is None:
        return None
    return np.random.RandomState(np.random.MT19937([worker.seed, next(_stream_numbers(os.getpid()))]))
