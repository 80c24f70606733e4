"""Finding steps that draw random numbers without saying so, by watching the generators that they can reach."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from monai.transforms import InvertibleTransform, Randomizable, RandomizableTrait

from ..transforms.compose import runs_in_order
from .introspection import reachable

GENERATORS = (np.random.RandomState, np.random.Generator, random.Random, torch.Generator)


def generators_of(step: object) -> list[Any]:
    """All that `step` may draw from, apart from the global ones. A `Compose` draws only to seed its steps."""
    found = list(reachable(step, shared=True))
    idle = {id(each.R) for each in found if runs_in_order(each)}
    generators = [each.R if isinstance(each, Randomizable) else each for each in found]
    return [each for each in generators if isinstance(each, GENERATORS) and id(each) not in idle]


@contextmanager
def watching_generators(step: object = None) -> Iterator[list[str]]:
    """Yields a list that afterwards names each generator that was drawn from: the global ones, and those of `step`."""
    before, drawn = _states(step), list[str]()
    yield drawn
    drawn += [name for name, state in _states(step).items() if state != before[name]]


def _states(step: object) -> dict[str, bytes]:
    """The states of the global generators, and of those of `step`, under the names that a report gives them."""
    return {
        "the global generator of NumPy": pickle.dumps(np.random.get_state()),
        "the global generator of torch": _state(torch.default_generator),
        "the global generator of Python": pickle.dumps(random.getstate()),
        "a generator of its own": b"".join(map(_state, generators_of(step))),
    }


@contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Afterwards, the global generators of NumPy, torch and Python are as they were before."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


class Uncached(InvertibleTransform, RandomizableTrait):
    """Keeps a `step` that was seen to draw from a `generator` out of every cache."""

    is_users_code = True

    def __init__(self, step: Any, generator: str) -> None:
        self.step, self.generator = step, generator
        self.__name__ = getattr(step, "__name__", type(step).__name__)

    def __call__(self, data: Any) -> Any:
        return self.step(data)

    def inverse(self, data: Any) -> Any:
        return self.step.inverse(data) if isinstance(self.step, InvertibleTransform) else data

    def __repr__(self) -> str:
        return repr(self.step)
