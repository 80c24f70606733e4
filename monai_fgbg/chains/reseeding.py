"""Seeding a chain for each batch. MONAI's way makes a generator for each step, which takes longer than the batch."""

from __future__ import annotations

import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable


class Reseeder:
    """Gives every `Randomizable` in `chain`, however deep, one generator that can be seeded in microseconds."""

    def __init__(self, chain: Any) -> None:
        self.random = np.random.RandomState()
        self._own_ways = []  # users' steps that may keep other generators
        for step in _randomizables(chain, set()):
            step.R = self.random
            if not type(step).set_random_state.__module__.startswith(("monai.", "monai_fgbg.")):
                self._own_ways.append(step)

    def seed(self, entropy: Sequence[int]) -> None:
        self.random.seed(np.random.SeedSequence(entropy).generate_state(4))
        for step in self._own_ways:
            step.set_random_state(int(self.random.randint(2**32, dtype=np.uint32)))


def _randomizables(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen or isinstance(value, (type, types.ModuleType, torch.Tensor)):
        return
    seen.add(id(value))
    if isinstance(value, Randomizable):
        yield value
    if isinstance(value, (list, tuple, dict)):
        inside = value.values() if isinstance(value, dict) else value
    else:
        inside = vars(value).values() if callable(value) and hasattr(value, "__dict__") else ()
    for item in list(inside):
        yield from _randomizables(item, seen)
