"""Looking into a step: whose code it runs, and which objects it holds."""

from __future__ import annotations

import types
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from monai.transforms import Compose, Lambda, Lambdad

_LIBRARIES = ("monai", "monai_fgbg", "numpy", "scipy", "skimage", "torch")


def is_users_code(step: object) -> bool:
    """Whether `step` runs code that is not MONAI's or ours, and so may do anything."""
    if getattr(step, "is_users_code", False) is True:
        return True
    if isinstance(step, Compose) and is_from_a_library(type(step)):
        return any(map(is_users_code, step.transforms))
    return isinstance(step, (Lambda, Lambdad, types.FunctionType)) or not is_from_a_library(type(step))


def is_from_a_library(code: type | types.FunctionType) -> bool:
    """Whether `code` is MONAI's, ours, or that of a library that both build on."""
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
        return _surroundings(value) if shared and not is_from_a_library(value) else []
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
