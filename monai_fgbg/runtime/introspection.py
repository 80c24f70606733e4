"""The random generators that a step can reach, also where it does not say that it is random."""

from __future__ import annotations

import pickle
import random
import types
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, InvertibleTransform, Lambda, Lambdad, Randomizable, RandomizableTrait

from .compose import runs_in_order

GENERATORS = (np.random.RandomState, np.random.Generator, random.Random, torch.Generator)
_LIBRARIES = ("monai", "monai_fgbg", "numpy", "scipy", "skimage", "torch")


def is_users_code(step: object) -> bool:
    """Whether `step` runs code that is not MONAI's or ours, and so may do anything."""
    if isinstance(step, Uncached):
        return True
    if isinstance(step, Compose) and _is_from_a_library(type(step)):
        return any(map(is_users_code, step.transforms))
    return isinstance(step, (Lambda, Lambdad, types.FunctionType)) or not _is_from_a_library(type(step))


def _is_from_a_library(code: type | types.FunctionType) -> bool:
    return (code.__module__ or "").partition(".")[0] in _LIBRARIES


def reachable(value: object, shared: bool = False, seen: set[int] | None = None) -> Iterator[Any]:
    """`value` and what it holds. With `shared`, also what its functions take from around them, which no copy has."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, (type, types.ModuleType, torch.Tensor)):
        return
    seen.add(id(value))
    yield value
    for item in _held_by(value, shared):
        yield from reachable(item, shared, seen)


def _held_by(value: object, shared: bool) -> list[object]:
    if isinstance(value, (list, tuple, dict)):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return [value.__self__]
    if isinstance(value, types.FunctionType):
        return _surroundings(value) if shared and not _is_from_a_library(value) else []
    if not (callable(value) and hasattr(value, "__dict__")):
        return []
    return [*vars(value).values(), *([type(value).__call__] if shared else [])]


def _surroundings(function: types.FunctionType) -> list[object]:
    found = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # the variable has no value yet
            continue
    return [*found, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def generators_of(step: object) -> list[Any]:
    """All that `step` may draw from, apart from the global ones. A `Compose` draws only to seed its steps."""
    found = list(reachable(step, shared=True))
    idle = {id(each.R) for each in found if runs_in_order(each)}
    generators = [each.R if isinstance(each, Randomizable) else each for each in found]
    return [each for each in generators if isinstance(each, GENERATORS) and id(each) not in idle]


def generator_states(step: object = None) -> dict[str, bytes]:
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

    def __init__(self, step: Any, generator: str) -> None:
        self.step, self.generator = step, generator
        self.__name__ = getattr(step, "__name__", type(step).__name__)

    def __call__(self, data: Any) -> Any:
        return self.step(data)

    def inverse(self, data: Any) -> Any:
        return self.step.inverse(data) if isinstance(self.step, InvertibleTransform) else data

    def __repr__(self) -> str:
        return repr(self.step)
