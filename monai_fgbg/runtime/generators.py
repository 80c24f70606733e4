"""Where folded steps get their random generators: from their own transforms, or in a loader from one for all."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from monai.transforms import Randomizable
from torch.utils.data import get_worker_info

from .._core.steps import step_name
from .._core.warnings import warn
from ..ops.op import Generators
from ..sampling.controls import DEFAULT_DRAW, DrawOptions
from ..transforms.compose import leaves
from .hidden_draws import generators_of
from .introspection import is_users_code, reachable
from .program import Step, Transform


class GeneratorSource(Protocol):
    """Gives the runtime what each folded step draws with."""

    def generators(self, step: Step) -> Generators:
        """Those that the op of `step` draws from."""

    def draw_options(self, step: Step) -> DrawOptions:
        """Those for the cropper of `step`."""

    def transform(self, step: Step) -> Transform:
        """The transform of `step`, or a copy of it, for input that its op does not take."""


class StepGenerators:
    """A `GeneratorSource` by which each step draws from its own transform, which is seeded as in any `Compose`."""

    def generators(self, step: Step) -> Generators:
        return [part.R for part in step.generators]

    def draw_options(self, step: Step) -> DrawOptions:
        return DEFAULT_DRAW

    def transform(self, step: Step) -> Transform:
        return step.transform


class SharedGenerator:
    """A `GeneratorSource` by which all steps draw from `random`. Set `aim` to choose the group of the next crop.

    A loader seeds each batch, and MONAI's way of that, with a new generator for each step, takes longer than the batch.
    """

    def __init__(self, random: np.random.RandomState) -> None:
        self._random, self._generators = random, (random,) * 4
        self._copies: dict[Step, Transform] = {}
        self.aim: tuple[int, int] | None = None

    def generators(self, step: Step) -> Generators:
        return self._generators

    def draw_options(self, step: Step) -> DrawOptions:
        return DrawOptions(self._random, self.aim)

    def transform(self, step: Step) -> Transform:
        if step not in self._copies:
            self._copies[step] = copy.deepcopy(step.transform)
            Reseeder(self._copies[step], self._random)
        return self._copies[step]


class Reseeder:
    """Gives every `Randomizable` in `chain`, however deep, one generator that can be seeded in microseconds."""

    def __init__(self, chain: Any, random: np.random.RandomState | None = None) -> None:
        self.random = random or np.random.RandomState()
        steps = randomizables(chain)
        for step in steps:
            step.R = self.random
        self._own_ways = list(filter(_seeds_in_its_own_way, steps))

    def seed(self, entropy: Sequence[int]) -> None:
        self.random.seed(np.random.SeedSequence(entropy).generate_state(4))
        for step in self._own_ways:
            step.set_random_state(int(self.random.randint(2**32, dtype=np.uint32)))


def note_worker_seed(chain: Randomizable) -> None:
    """Note that `chain` was seeded just now, if this is a worker process of a `DataLoader`."""
    if (worker := get_worker_info()) is not None:
        vars(chain)["_worker_seed"] = worker.seed


def missing_worker_seed(chain: Randomizable) -> int | None:
    """A seed for `chain`, if this is a worker process that has not seeded it.

    Torch's own loader seeds no chain, so each of its workers would repeat the same draws in every epoch.
    """
    if (worker := get_worker_info()) is None or vars(chain).get("_worker_seed") == worker.seed:
        return None
    entropy = [worker.seed, int(chain.R.randint(2**32, dtype=np.uint32))]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def unseeded_generators(step: Any) -> list[Any]:
    """The generators that `step` may draw from, and that a `Reseeder` does not reach."""
    seeded = randomizables(step)
    if any(map(_seeds_in_its_own_way, seeded)):
        return []
    reached = {id(each.R) for each in seeded}
    return [each for each in generators_of(step) if id(each) not in reached]


def warn_of_unseeded_steps(chain: Any) -> None:
    """Warn of each user's step in `chain` that holds a generator which a loader's seed does not reach."""
    for step in filter(is_users_code, leaves(chain, any_order=True)):
        if unseeded_generators(step):
            warn(
                f"{step_name(step)} uses a random transform or a generator that the loader's seed does not reach, so "
                "its draws depend on the threads and are not repeated when a run is resumed. Put that transform into "
                "the chain itself, or make the step a monai.transforms.Randomizable that draws from self.R.",
                stacklevel=3,
            )


def randomizables(chain: Any) -> list[Randomizable]:
    """All that `chain` holds, however deep, in an order that is the same in every copy of it."""
    return [each for each in reachable(chain) if isinstance(each, Randomizable)]


def _seeds_in_its_own_way(step: Randomizable) -> bool:
    """Such a step may keep other generators."""
    return not type(step).set_random_state.__module__.startswith(("monai.", "monai_fgbg."))
