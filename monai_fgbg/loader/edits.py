"""Noticing that a user has changed a step between two passes, as in a schedule for its `prob`."""

from __future__ import annotations

import itertools
import logging
import types
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from numbers import Number

import numpy as np
import torch

from .._core.interop import edit_count
from ..cache.fingerprint import digest
from ..cache.read_values import values_read_by
from ..compiler.staged import StagedChain
from ..runtime.hidden_draws import GENERATORS
from ..transforms.compose import leaves

_BY_VALUE = (type(None), Number, str, bytes, slice, range, np.generic, np.dtype, torch.dtype, torch.device)
_SHARED_BY_COPIES = (type, types.ModuleType, types.FunctionType, logging.Logger)


def settings_of(chain: object) -> list[object]:
    """All that a copy of the steps of `chain` would hold. It is equal for as long as nobody edits them."""
    steps = [leaf for step in (chain if isinstance(chain, Sequence) else [chain]) for leaf in leaves(step)]
    found: list[object] = [list(map(id, steps))]
    waiting: list[object] = list(steps)
    seen: dict[int, object] = {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, _BY_VALUE):
            found.append(repr(value))  # which also equals itself for NaN
        elif not (id(value) in seen or isinstance(value, GENERATORS)):
            seen[id(value)] = value
            parts = list(_parts_of(value))
            found.append((type(value), len(parts), _content_of(value)))
            waiting += parts
    return found


def front_digest(chain: StagedChain) -> str | None:
    """A hash of the cached front of `chain`, with the values that its functions read. None if it has none."""
    with suppress(RecursionError, ValueError):  # a step may refer to a whole trainer, or to a variable that is unset
        return digest(chain.front().transforms)
    return None


def values_of_front(chain: StagedChain) -> Set[tuple[str, str]]:
    """The name and a hash of each value that the user's code in the cached front can read, such as ``args.scale``."""
    return values_read_by(chain.front()).hashes.items()


def _parts_of(value: object) -> Iterable[object]:
    if isinstance(value, (*_SHARED_BY_COPIES, torch.Tensor, np.ndarray)):
        return ()
    if isinstance(value, Mapping):
        return itertools.chain(*value.items())
    if isinstance(value, (list, tuple, Set)):
        return value
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    attributes = getattr(value, "__dict__", {}) | slots
    return itertools.chain(*(pair for pair in attributes.items() if pair[0] != "_tracing"))


def _content_of(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return id(value), edit_count(value)
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    return id(value) if isinstance(value, _SHARED_BY_COPIES) else None
