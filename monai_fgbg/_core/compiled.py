"""Numba, which is optional. It is imported on first use, since that takes most of a second."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .doubts import warn


def has_numba() -> bool:
    return sys.modules.get("numba", True) is not None and _numba_imports()


@cache
def _numba_imports() -> bool:
    if importlib.util.find_spec("numba") is None:
        return False
    try:
        importlib.import_module("numba")
    except ImportError as error:  # such as a NumPy that is too new for it
        warn(f"Numba cannot be imported, so slower code takes its place: {error}", stacklevel=2)
        return False
    return True


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a serial function that releases the GIL. Numba's own threads would not survive a fork."""
    numba = importlib.import_module("numba")

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(nogil=True, cache=True, error_model="numpy", **options)(function)
        except RuntimeError:  # there is no folder to which the compiled code can be written
            return numba.njit(nogil=True, error_model="numpy", **options)(function)

    return compile_lazily


def is_compilable(array: Any) -> bool:
    """Whether a kernel can read `array` in place."""
    if not isinstance(array, np.ndarray) or not array.size:
        return False
    return array.dtype.isnative and array.flags.aligned and array.dtype.char in "?bBhHiIlLqQfd"


def flat_view(array: np.ndarray) -> tuple[np.ndarray, int, tuple[int, ...]]:
    """The memory that `array` spans as one read-only axis, with the position of its first item and its steps.

    Kernels take arrays in this form, so that each is compiled once per dtype, whatever the layout.
    """
    steps = tuple([stride // array.itemsize for stride in array.strides])
    spans = [step * (length - 1) for step, length in zip(steps, array.shape)]
    origin = -sum([span for span in spans if span < 0])
    lowest = array[tuple([slice(None, None, -1 if span < 0 else 1) for span in spans])] if origin else array
    return as_strided(lowest, (sum(map(abs, spans)) + 1,), (array.itemsize,), writeable=False), origin, steps
