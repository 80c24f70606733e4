"""The hash that names a cache entry.

It must stay exactly as it is, or the entries of earlier releases would not be found. It need not be complete:
`freshness` decides whether an entry is still right.
"""

from __future__ import annotations

import hashlib
import logging
import re
import threading
import types
from collections.abc import Iterator, Mapping, Set
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from monai.data import ImageReader, MetaTensor

from .._core.arrays import to_numpy
from .._core.sample_object import SampleObject, stored_state

# Their code is identified by name; other people's functions are identified by what they do.
LIBRARIES = {"builtins", "abc", "typing", "monai", "monai_fgbg", "nibabel", "numpy", "scipy", "skimage", "torch"}
SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...), re.Pattern)
BY_TEXT = (PurePath, np.dtype, np.generic, torch.dtype, torch.device, torch.memory_format, np.ufunc)
NO_ARGUMENT = (threading.local, np.random.RandomState, logging.Logger, type(threading.Lock()), type(threading.RLock()))
# What MONAI's transforms and readers note down while they run.
_RUN_STATE = {"_tracing"}
_READER_STATE = {"filenames", "has_series"}


def digest(value: Any) -> str:
    """A hash of `value` that is the same in every process."""
    hasher = hashlib.sha256()
    for token in _tokens(value, ()):
        data = token.encode(errors="backslashreplace") if isinstance(token, str) else token
        hasher.update(b"%d:" % len(data))
        hasher.update(data)
    return hasher.hexdigest()[:32]


def _tokens(value: Any, parents: tuple[int, ...]) -> Iterator[Any]:
    if type(value) is str:  # most of an item, which is hashed at every fetch
        yield repr(value)
    elif isinstance(value, Enum):
        yield f"{type(value).__qualname__}.{value.name}"
    elif isinstance(value, BY_TEXT):
        yield f"{type(value).__name__}:{value}"
    elif isinstance(value, SCALARS):
        yield repr(value)
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif id(value) in parents:
        yield "cycle"
    elif not isinstance(value, NO_ARGUMENT):
        kind, parts = _parts(value)
        yield kind
        for part in parts:
            yield from [part] if isinstance(part, memoryview) else _tokens(part, (*parents, id(value)))
        yield "end"


def _parts(value: Any) -> tuple[str, Any]:
    """A name for the kind of `value`, and the values that define it."""
    if isinstance(value, torch.Tensor):
        return "tensor", (value.dtype, to_numpy(value), value.affine if isinstance(value, MetaTensor) else None)
    if isinstance(value, np.ndarray):
        data = value.tolist() if value.dtype.hasobject else np.ascontiguousarray(value).ravel().view(np.uint8).data
        return "array", (value.dtype, value.shape, data)
    if isinstance(value, Mapping):
        return "mapping", sorted(value.items(), key=lambda item: digest(item[0]))
    if isinstance(value, Set):
        return "set", sorted(map(digest, value))
    if isinstance(value, (list, tuple)):
        return "sequence", value
    if isinstance(value, partial):
        return "partial", (value.func, value.args, value.keywords)
    if isinstance(value, types.MethodType):
        return "method", (value.__func__, value.__self__)
    if isinstance(value, types.CodeType):
        return "code", (value.co_code, value.co_consts, value.co_names)
    if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
        return value.__qualname__, _behavior(value)
    if isinstance(value, SampleObject):
        return type(value).__name__, (stored_state(value),)
    return "object", (type(value), attributes_of(value))


def _behavior(value: Any) -> list[Any]:
    """The code of a class or function, with the values that a function takes from around it."""
    package = (value.__module__ or "builtins").partition(".")[0]
    local = "<" in value.__qualname__
    if isinstance(value, types.BuiltinFunctionType) or (package in LIBRARIES and not local):
        return [package]
    if isinstance(value, type):
        members = {name: getattr(member, "__func__", member) for name, member in vars(value).items()}
        return [value.__bases__, {name: code for name, code in members.items() if isinstance(code, types.FunctionType)}]
    used = {name: value.__globals__.get(name) for name in _names(value.__code__)}
    constants = {name: item for name, item in used.items() if _is_constant(item)}
    closure = [cell.cell_contents for cell in value.__closure__ or ()]
    return [value.__code__, value.__defaults__, value.__kwdefaults__, closure, constants]


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _is_constant(value: Any) -> bool:
    """Whether a global counts as part of the functions that use it. Other objects tend to be logs and counters."""
    return isinstance(value, (*SCALARS, *BY_TEXT, tuple, list, dict, frozenset, np.ndarray, types.FunctionType))


def attributes_of(value: Any) -> Any:
    """Those of an object, without what MONAI notes in it while it runs."""
    if not hasattr(value, "__dict__"):
        try:
            return value.__reduce_ex__(2)[1:3]
        except TypeError:
            return None  # open files and the like
    skipped = _RUN_STATE | _READER_STATE if isinstance(value, ImageReader) else _RUN_STATE
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {name: item for name, item in (vars(value) | slots).items() if name not in skipped}
