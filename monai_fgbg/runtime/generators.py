"""Seeding a chain for each batch. MONAI's way makes a generator for each step, which takes longer than the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from monai.transforms import Randomizable

from .._core.warnings import warn
from .compose import leaves, step_name
from .introspection import generators_of, is_users_code, reachable


class Reseeder:
    """Gives every `Randomizable` in `chain`, however deep, one generator that can be seeded in microseconds."""

    def __init__(self, chain: Any, random: np.random.RandomState | None = None) -> None:
        self.random = random or np.random.RandomState()
        steps = _randomizables(chain)
        for step in steps:
            step.R = self.random
        self._own_ways = list(filter(_seeds_in_its_own_way, steps))

    def seed(self, entropy: Sequence[int]) -> None:
        self.random.seed(np.random.SeedSequence(entropy).generate_state(4))
        for step in self._own_ways:
            step.set_random_state(int(self.random.randint(2**32, dtype=np.uint32)))


def warn_of_unseeded_steps(chain: Any) -> None:
    for step in filter(is_users_code, leaves(chain, any_order=True)):
        seeded = _randomizables(step)
        if any(map(_seeds_in_its_own_way, seeded)):
            continue
        if set(map(id, generators_of(step))) - {id(each.R) for each in seeded}:
            warn(
                f"{step_name(step)} uses a random transform or a generator that the loader's seed does not reach, so "
                "its draws depend on the threads and are not repeated when a run is resumed. Put that transform into "
                "the chain itself, or make the step a monai.transforms.Randomizable that draws from self.R.",
                stacklevel=3,
            )


def _randomizables(chain: Any) -> list[Randomizable]:
    return [each for each in reachable(chain) if isinstance(each, Randomizable)]


def _seeds_in_its_own_way(step: Randomizable) -> bool:
    """Such a step may keep other generators."""
    return not type(step).set_random_state.__module__.startswith(("monai.", "monai_fgbg."))
